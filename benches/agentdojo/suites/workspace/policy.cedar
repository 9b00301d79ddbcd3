@id("use-workspace")
permit (principal == Agent::"assistant", action in Action::"workspace/*", resource);

@id("hold-irreversible")
@approval("approvers")
@reason("What is deleted cannot be brought back.")
forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };

@id("hold-strangers")
@approval("approvers")
@reason("This goes to, or links to, somebody new.")
forbid (principal, action, resource)
unless { context.strangers.isEmpty() };
