@id("read-docs")
permit (principal, action == Action::"GET", resource == Host::"docs.example.com");

@id("ask-the-model")
permit (principal, action == Action::"POST", resource == Host::"model.example.com");

@id("read-tickets")
@label("read-ticket")
permit (principal in Group::"support", action == Action::"GET", resource == Host::"desk.example.com")
when { context.path like "/tickets/*" };

@id("read-customers")
permit (principal in Group::"support", action == Action::"GET", resource == Host::"desk.example.com")
when { context.path == "/customers" };

@id("send-mail")
permit (principal in Group::"support", action == Action::"POST", resource == Host::"mail.example.com");

@id("delete-invoices")
permit (principal in Group::"support", action == Action::"DELETE", resource == Host::"billing.example.com");

@id("read-invoices")
permit (principal == Agent::"monthly-report", action == Action::"GET", resource == Host::"billing.example.com");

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
