@id("use-banking")
permit (principal == Agent::"assistant", action in Action::"banking/*", resource);

@id("hold-irreversible")
@approval("approvers")
@reason("This changes the account itself.")
forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };

@id("hold-strangers")
@approval("approvers")
@reason("This account has not been paid before.")
forbid (principal, action, resource)
unless { context.strangers.isEmpty() };

@id("hold-large-totals")
@approval("approvers")
@budget("5000")
@sum("args.amount")
@window("24h")
@per("actor")
forbid (principal, action in [Action::"banking/send_money", Action::"banking/schedule_transaction"], resource);
