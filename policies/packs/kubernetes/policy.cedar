// Pack kubernetes, revision 1.
// The clusters under [egress.kubernetes]: reads pass, and so do ConfigMaps outside the system's namespaces.
// Secrets and tokens are denied, and all else is irreversible.
// To keep it to some agents, set `group` under [pack.kubernetes] in the config.

@id("kubernetes")
permit (principal, action in [Action::"http", Action::"websocket"], resource)
when { context has kubernetes };

// A list has their values, and so has the answer to a change or a deletion.
@id("kubernetes-no-secrets")
@reason("The answer would hold the values of Secrets.")
forbid (principal, action in [Action::"http", Action::"websocket"], resource)
when { context has kubernetes && context.kubernetes.group == "" && context.kubernetes.resource == "secrets" }
unless { context has kubernetes && context.kubernetes.verb == "create" };

@id("kubernetes-no-tokens")
@reason("This would give the agent a credential, with which it could go around the gateway.")
forbid (principal, action in [Action::"http", Action::"websocket"], resource)
when {
  context has kubernetes && (
    ["token", "secrets"].contains(context.kubernetes.subresource) ||
    context.kubernetes.group == "certificates.k8s.io" && ["create", "update", "patch"].contains(context.kubernetes.verb)
  )
};
