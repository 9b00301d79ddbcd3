// Pack crates, revision 1.
// crates.io: fetching passes, and publishing and yanking wait for a person.
// To keep it to some agents, set `group` under [pack.crates] in the config.

@id("crates-fetch")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource)
when { [Host::"index.crates.io", Host::"static.crates.io"].contains(resource) };

@id("crates-search")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource == Host::"crates.io")
when { context.path == "/api/v1/crates" || context.path like "/api/v1/crates/*" };

// Remove these two if no agent publishes.
@id("crates-publish")
permit (principal, action == Action::"PUT", resource == Host::"crates.io")
when { context.path == "/api/v1/crates/new" || context.path like "/api/v1/crates/*/unyank" };

@id("crates-yank")
permit (principal, action == Action::"DELETE", resource == Host::"crates.io")
when { context.path like "/api/v1/crates/*/*/yank" };
