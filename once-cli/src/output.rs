//! Keys as tables and as JSON. Everything that came from a store is escaped before it is printed.

use std::io::{ErrorKind, Write};
use std::time::{Duration, SystemTime};

use once::ParkReason;
use once::admin::{Failure, KeyReport, StepReport, StepState, StoredResult};
use once::codec::{Codec, MessagePack};
use once::store::State;
use serde_json::{Value, json};

use crate::failure::Exit;

/// Steps named in one row of the table.
const STEPS_IN_A_ROW: usize = 3;

/// Recovery takes a due key well within this time, if any instance can.
const LATE: Duration = Duration::from_secs(5);

/// Prints a line. A reader that has left, such as `head`, ends the program.
pub fn print(line: impl std::fmt::Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}") {
        std::process::exit(if error.kind() == ErrorKind::BrokenPipe { 0 } else { Exit::Store as i32 });
    }
}

/// Text that cannot move the cursor or reorder a line.
pub fn escaped(text: &str) -> String {
    let escape = |letter: char| {
        if matches!(letter, '"' | '\'' | '\\') { letter.into() } else { letter.escape_debug().to_string() }
    };
    text.chars().map(escape).collect()
}

/// JSON allows some control characters unescaped, which a terminal would act on, as it would on those that reorder a line.
pub fn print_json(value: &Value) {
    let is_active =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |letter: char| if is_active(letter) { format!("\\u{:04x}", letter as u32) } else { letter.into() };
    print(value.to_string().chars().map(escape).collect::<String>());
}

fn state(key: &KeyReport) -> &'static str {
    match key.state {
        State::Running(_) => "running",
        State::Interrupted(_) => "interrupted",
        State::Suspended(_) => "suspended",
        State::Parked(_) => "parked",
        State::Cancelled(_) => "cancelled",
        State::Completed(_) => "completed",
        _ => "unknown",
    }
}

/// What a retry gets first from a step.
fn step_state(step: &StepReport) -> &'static str {
    match step.state {
        StepState::Saved | StepState::Failed if step.saved_failures > 0 => "failure_saved",
        state => state.as_str(),
    }
}

pub fn age(key: &KeyReport) -> Option<Duration> {
    key.first_started.map(|time| time.elapsed().unwrap_or_default())
}

/// To its two largest units.
fn roughly(duration: Duration) -> String {
    let text = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn timestamp(time: SystemTime) -> Option<String> {
    let mut text = String::new();
    std::fmt::write(&mut text, format_args!("{}", humantime::format_rfc3339_seconds(time))).ok().map(|()| text)
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| escaped(&value.to_string()))
}

pub fn to_json(key: &KeyReport) -> Value {
    let steps = key.steps.iter().map(|step| {
        json!({ "name": step.name, "state": step.state.as_str(), "key": step.key, "saved_failures": step.saved_failures })
    });
    json!({
        "id": key.id.to_string(),
        "state": state(key),
        "operation": key.operation,
        "first_started": key.first_started.and_then(timestamp),
        "expires_at": key.expires_in.and_then(|left| SystemTime::now().checked_add(left)).and_then(timestamp),
        "attempts": key.attempts,
        "due_at": due_at(key).and_then(timestamp),
        "cancelled": key.is_cancelled,
        "declined": key.is_declined,
        "parked_for": key.park_reason.map(ParkReason::as_str),
        "failure": key.failure.as_ref().map(|Failure { time, attempt, step, text, .. }| {
            json!({ "time": timestamp(*time), "attempt": attempt, "step": step, "text": text })
        }),
        "steps": steps.collect::<Vec<_>>(),
        "unreadable": key.is_unreadable,
    })
}

fn due_at(key: &KeyReport) -> Option<SystemTime> {
    SystemTime::now().checked_add(key.due_in?)?.checked_sub(key.overdue_by.unwrap_or_default())
}

/// When recovery takes the key, or for how long it has not.
fn due(key: &KeyReport) -> Option<String> {
    // On a running key it is only the end of a lease that is being renewed.
    let due_in = key.due_in.filter(|_| !matches!(key.state, State::Running(_)))?;
    Some(match key.overdue_by {
        _ if key.is_declined => "no_build".into(),
        Some(overdue) if overdue >= LATE => format!("{} ago", roughly(overdue)),
        _ if due_in.as_secs() == 0 => "now".into(),
        _ => format!("in {}", roughly(due_in)),
    })
}

fn due_or_reason(key: &KeyReport) -> Option<String> {
    due(key)
        .or(key.park_reason.map(|reason| reason.as_str().into()))
        .or(is_cancelling(key).then(|| "cancelling".into()))
}

fn is_cancelling(key: &KeyReport) -> bool {
    key.is_cancelled && matches!(key.state, State::Running(_))
}

/// The widths are fixed, so that rows are printed as they are found.
fn columns([id, state, next, age, attempts, operation, steps, failure]: [&str; 8]) -> String {
    format!("{id:64}  {state:11}  {next:14}  {age:9}  {attempts:8}  {operation:24}  {steps:24}  {failure}")
}

pub fn heading() -> String {
    columns(["ID", "STATE", "DUE/REASON", "AGE", "ATTEMPTS", "OPERATION", "STEPS", "FAILURE"])
}

pub fn row(key: &KeyReport) -> String {
    let (saved, open): (Vec<_>, Vec<_>) = key.steps.iter().partition(|step| step_state(step) == "saved");
    let mut steps: Vec<_> = (!saved.is_empty()).then(|| format!("{} saved", saved.len())).into_iter().collect();
    steps.extend(open.iter().take(STEPS_IN_A_ROW).map(|step| format!("{}: {}", step.name, step_state(step))));
    steps.extend((open.len() > STEPS_IN_A_ROW).then(|| format!("{} more", open.len() - STEPS_IN_A_ROW)));
    steps.extend(key.is_unreadable.then(|| "unreadable".into()));
    let steps = or_dash((!steps.is_empty()).then(|| steps.join(", ")));
    let (age, attempts, operation) =
        (or_dash(age(key).map(roughly)), or_dash(key.attempts), or_dash(key.operation.as_ref()));
    let failure = or_dash(key.failure.as_ref().and_then(|failure| failure.text.lines().next()));
    let next = or_dash(due_or_reason(key));
    columns([&key.id.to_string(), state(key), &next, &age, &attempts, &operation, &steps, &failure])
}

fn field(name: &str, value: impl std::fmt::Display) -> String {
    format!("{name:14} {value}")
}

/// A line for each thing that is known of a key.
pub fn details(key: &KeyReport) -> Vec<String> {
    let mut lines = vec![
        field("id", key.id),
        field("state", state(key)),
        field("operation", or_dash(key.operation.as_ref())),
        field("first started", or_dash(key.first_started.and_then(timestamp))),
        field("attempts", or_dash(key.attempts)),
        field("expires in", or_dash(key.expires_in.map(roughly))),
    ];
    lines.extend(due(key).map(|due| field("due", due)));
    lines.extend(is_cancelling(key).then(|| field("cancelling", "its running step has yet to end")));
    lines.extend(key.park_reason.map(|reason| field("parked for", reason.as_str())));
    if let Some(Failure { time, attempt, step, text, .. }) = &key.failure {
        let step = step.as_ref().map_or(String::new(), |step| format!(", in the step {}", escaped(step)));
        lines.push(field("failed", format_args!("{}, attempt {attempt}{step}", or_dash(timestamp(*time)))));
        lines.extend(text.lines().map(|line| field("failure", escaped(line))));
    }
    lines.extend(
        key.is_unreadable.then(|| field("journal", "unreadable; if it is sealed, set ONCE_KEYRING or pass --keyring")),
    );
    let steps =
        key.steps.iter().map(|step| format!("{:15}  key {}  {}", step_state(step), step.key, escaped(&step.name)));
    lines.extend(steps.map(|step| field("step", step)));
    lines
}

fn text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}

/// As JSON, or as text if JSON cannot hold it.
pub fn saved_value(bytes: &[u8]) -> Value {
    MessagePack.decode(bytes).unwrap_or_else(|_| text(bytes).into())
}

pub fn value_details(label: &str, values: &Value) -> Vec<String> {
    let values = values.as_object().into_iter().flatten();
    values.map(|(name, value)| field(label, escaped(&format!("{name} = {value}")))).collect()
}

/// A result's kind and status, and its content only if `with_content`.
pub async fn result_to_json(result: StoredResult, with_content: bool) -> Value {
    let (mut summary, content) = match result {
        StoredResult::Response(response) => {
            let (head, body) = response.into_parts();
            let headers: Vec<_> =
                head.headers.iter().map(|(name, value)| format!("{name}: {}", text(value.as_bytes()))).collect();
            let body = text(&axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default());
            (
                json!({ "kind": "response", "status": head.status.as_u16() }),
                vec![("headers", json!(headers)), ("body", json!(body))],
            )
        }
        StoredResult::Value(ref bytes) | StoredResult::Error(ref bytes) => {
            let kind = if matches!(result, StoredResult::Value(_)) { "value" } else { "error" };
            // MessagePack would take the first byte of JSON for a whole number.
            let value = serde_json::from_slice(bytes).ok().filter(|_| bytes.len() > 1);
            (json!({ "kind": kind }), vec![("value", value.unwrap_or_else(|| saved_value(bytes)))])
        }
        _ => (json!({ "kind": "not_replayable" }), Vec::new()),
    };
    for (name, value) in content.into_iter().filter(|_| with_content) {
        summary[name] = value;
    }
    summary
}

pub fn result_details(result: &Value) -> Vec<String> {
    let mut lines = vec![field("result", or_dash(result["kind"].as_str()))];
    lines.extend(result.get("status").map(|status| field("status", status)));
    lines.extend(
        result["headers"].as_array().into_iter().flatten().map(|header| field("header", or_dash(header.as_str()))),
    );
    lines.extend(result["body"].as_str().map(|body| field("body", escaped(body))));
    lines.extend(result.get("value").map(|value| field("value", or_dash(Some(value)))));
    lines
}
