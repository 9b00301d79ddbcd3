// Pack npm, revision 1.
// The npm registry: installing and auditing pass, and publishing waits for a person.
// To keep it to some agents, set `group` under [pack.npm] in the config.

// Accounts, tokens and teams lie under /-/.
@id("npm-install")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource == Host::"registry.npmjs.org")
when {
  !(context.path like "/-/*") ||
  ["/-/ping", "/-/v1/search", "/-/npm/v1/keys"].contains(context.path) ||
  context.path like "/-/npm/v1/attestations/*" ||
  context.path like "/-/package/*/dist-tags"
};

@id("npm-audit")
permit (principal, action == Action::"POST", resource == Host::"registry.npmjs.org")
when { context.effect == Effect::"read" };

// Remove this if no agent publishes.
@id("npm-publish")
permit (principal, action == Action::"PUT", resource == Host::"registry.npmjs.org")
when { !(context.path like "/*/*") || context.path like "/-/package/*/dist-tags/*" };
