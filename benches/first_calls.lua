-- For wrk: every request has a new key. Arguments: a key prefix, the body, the Authorization header.
local before, after, sent = nil, nil, 0

function init(args)
  local headers = { ["Content-Type"] = "application/json", Authorization = args[3], ["Idempotency-Key"] = args[1] .. "@" }
  before, after = wrk.format("POST", "/charges", headers, args[2]):match("^(.-)@(.*)$")
end

function request()
  sent = sent + 1
  return before .. string.format("%012d", sent) .. after
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(99), failed)
end
