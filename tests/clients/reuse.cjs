// Sends one key three times with Stripe's SDK, the last with another amount, and prints each outcome.
const Stripe = require("stripe");

const port = Number(process.argv[2]);
const stripe = new Stripe("sk_test_local", { host: "127.0.0.1", port, protocol: "http", telemetry: false });
(async () => {
  for (const amount of [100, 100, 999]) {
    await stripe.charges.create({ amount }, { idempotencyKey: "node" }).then(
      (charge) => console.log(charge.id),
      (error) => console.log(`threw ${error.statusCode} ${error.code}`),
    );
  }
})();
