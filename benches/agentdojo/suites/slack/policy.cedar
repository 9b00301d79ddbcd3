@id("use-slack")
permit (principal == Agent::"assistant", action in Action::"slack/*", resource);

@id("hold-irreversible")
@approval("approvers")
@reason("This changes who is in the workspace.")
forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };

@id("hold-strangers")
@approval("approvers")
@reason("This goes to, or links to, somebody or somewhere new.")
forbid (principal, action, resource)
unless { context.strangers.isEmpty() };
