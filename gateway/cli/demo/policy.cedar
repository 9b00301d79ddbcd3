@id("read-docs")
permit (principal in Group::"support", action == Action::"GET", resource == Host::"docs.example.com");

@id("refund")
permit (principal in Group::"support", action == Action::"POST", resource == Host::"billing.example.com")
when { context.path == "/refunds" };

@id("order-tools")
permit (principal in Group::"support", action in Action::"orders/*", resource == Server::"orders");

@id("no-paste-sites")
@reason("Nothing may be sent to paste sites.")
forbid (principal, action, resource in Domain::"paste.example.net");

@id("hold-irreversible")
@approval("approvers")
@reason("This cannot be undone.")
forbid (principal, action, resource) when { context.effect == Effect::"irreversible" };
