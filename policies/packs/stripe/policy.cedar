// Pack stripe, revision 1.
// Stripe: looking up customers and payments passes, and whatever moves money waits for a person.
// To keep it to some agents, set `group` under [pack.stripe] in the config.

@id("stripe-read")
permit (principal, action == Action::"GET", resource == Host::"api.stripe.com")
when {
  context.path like "/v1/balance*" || context.path like "/v1/charges*" ||
  context.path like "/v1/customers*" || context.path like "/v1/disputes*" ||
  context.path like "/v1/invoices*" || context.path like "/v1/payment_intents*" ||
  context.path like "/v1/prices*" || context.path like "/v1/products*" ||
  context.path like "/v1/refunds*" || context.path like "/v1/subscriptions*"
};

@id("stripe-undoable")
permit (principal, action == Action::"POST", resource == Host::"api.stripe.com")
when { context.effect != Effect::"irreversible" };

// Payouts, transfers and webhooks are left out, and so are denied.
@id("stripe-money")
permit (principal, action == Action::"POST", resource == Host::"api.stripe.com")
when {
  ["/v1/refunds", "/v1/payment_intents", "/v1/customers"].contains(context.path) ||
  context.path like "/v1/payment_intents/*/confirm" ||
  context.path like "/v1/payment_intents/*/capture" ||
  context.path like "/v1/invoices/*/pay" ||
  context.path like "/v1/invoices/*/send" ||
  context.path like "/v1/invoices/*/void"
};

@id("stripe-cancel-subscription")
permit (principal, action == Action::"DELETE", resource == Host::"api.stripe.com")
when { context.path like "/v1/subscriptions/*" };
