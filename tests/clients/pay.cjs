// Creates a charge with Stripe's SDK, on the loopback port that is given, and prints its id.
const Stripe = require("stripe");

const port = Number(process.argv[2]);
const stripe = new Stripe("sk_test_local", { host: "127.0.0.1", port, protocol: "http", telemetry: false });
stripe.charges.create({ amount: 100, currency: "eur" }).then((charge) => console.log(charge.id));
