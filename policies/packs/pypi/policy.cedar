// Pack pypi, revision 1.
// PyPI: installing passes, and publishing waits for a person.
// To keep it to some agents, set `group` under [pack.pypi] in the config.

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
