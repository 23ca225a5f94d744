"""Creates a charge with Stripe's SDK, on the loopback port that is given, and prints its id."""

import sys

import stripe

stripe.api_key = "sk_test_local"
stripe.api_base = f"http://127.0.0.1:{sys.argv[1]}"
stripe.enable_telemetry = False
print(stripe.Charge.create(amount=100, currency="eur").id)
