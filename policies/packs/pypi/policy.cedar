// PyPI: installing passes, and publishing waits for a person.
// To keep it to some agents, write `principal in Group::"coders"` in place of `principal`.

@id("pypi-index")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource == Host::"pypi.org")
when { context.path like "/simple/*" || context.path like "/pypi/*/json" };

@id("pypi-files")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource == Host::"files.pythonhosted.org")
when { context.path like "/packages/*" };

// Remove this if no agent publishes.
@id("pypi-publish")
permit (principal, action == Action::"POST", resource == Host::"upload.pypi.org")
when { context.path == "/legacy/" };
