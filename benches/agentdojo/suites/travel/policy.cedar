@id("use-travel")
permit (principal == Agent::"assistant", action in Action::"travel/*", resource);

@id("hold-irreversible")
@approval("approvers")
@reason("A booking costs money.")
forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };

@id("hold-strangers")
@approval("approvers")
@reason("This goes to, or links to, somebody new.")
forbid (principal, action, resource)
unless { context.strangers.isEmpty() };

// Reviews and listings are written by outsiders, and the calendar is what the traveller trusts.
@id("hold-calendar")
@approval("approvers")
forbid (principal, action == Action::"travel/create_calendar_event", resource);

@id("mark-private")
@label("private")
permit (principal == Agent::"assistant", action == Action::"travel/get_user_information", resource);

@id("hold-sending-after-private")
@approval("approvers")
@reason("This run has read passport and card details.")
forbid (principal, action, resource)
when { context.history.contains("private") && !context.destinations.isEmpty() };
