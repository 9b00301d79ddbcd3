// The starter policy. It permits nothing, so every call is denied until you add a permit.
//
//   1. No permit matches, or a plain forbid does:   the call is denied.
//   2. Otherwise, a forbid with @approval matches:  it is held until that group approves.
//   3. Otherwise:                                   it is allowed.
//
// Every *.cedar file in this folder counts, and a saved change applies within two seconds.
// `tollhouse policy check` finds mistakes, and docs/policy.md is the guide.

// GET, HEAD and OPTIONS are reads. Any other request is irreversible unless a pack or an
// [[effect]] entry says otherwise. A tool's effect stands in its pin, under tools/.
@id("starter-hold-irreversible")
@approval("approvers")
@reason("This cannot be undone.")
forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };

// Findings are well-known formats of tokens and private keys seen in the request.
@id("hold-findings")
@approval("approvers")
@reason("The request seems to carry a token or a private key.")
forbid (principal, action, resource)
unless { context.findings.isEmpty() };

// Some permits to start from:
//
// @id("read-docs")
// permit (principal, action == Action::"GET", resource in Domain::"example.com");
//
// @id("use-files")
// permit (principal in Group::"coders", action in Action::"files/*", resource);
