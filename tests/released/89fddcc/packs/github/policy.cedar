// GitHub by git, REST and GraphQL. effects.toml says which changes can be undone; the others
// that are permitted here wait for a person.
// To keep it to some agents, write `principal in Group::"coders"` in place of `principal`.

// EDIT: as written, an agent may write wherever the credential may, and a comment on a stranger's
// repository is a way to send data out. Name your repositories, in lower case, and uncomment.
// GraphQL names repositories by opaque ids, so this leaves it only its queries.
//
// @id("github-own-repositories")
// @reason("Changes are permitted only in this team's repositories.")
// forbid (principal, action in Action::"http", resource in Domain::"github.com")
// when { context.effect != Effect::"read" }
// unless {
//   (context has git && context.git.repository like "acme/*") ||
//   (resource == Host::"api.github.com" && context.path like "/repos/acme/*")
// };

@id("github-read")
permit (principal, action in [Action::"GET", Action::"HEAD"], resource)
when {
  [
    Host::"github.com", Host::"api.github.com", Host::"codeload.github.com",
    Host::"raw.githubusercontent.com", Host::"objects.githubusercontent.com",
    Host::"release-assets.githubusercontent.com"
  ].contains(resource)
};

@id("github-git")
permit (principal, action == Action::"POST", resource == Host::"github.com")
when { context has git };

// Queries, issues, comments and pull requests.
@id("github-undoable")
permit (principal, action in Action::"http", resource == Host::"api.github.com")
when { context.effect != Effect::"irreversible" };

@id("github-merge-and-commit")
permit (principal, action == Action::"PUT", resource == Host::"api.github.com")
when { context.path like "/repos/*/pulls/*/merge" || context.path like "/repos/*/contents/*" };

@id("github-retarget")
permit (principal, action == Action::"PATCH", resource == Host::"api.github.com")
when { context.path like "/repos/*/pulls/*" };

@id("github-delete-branch")
permit (principal, action == Action::"DELETE", resource == Host::"api.github.com")
when { context.path like "/repos/*/git/refs/heads/*" };

@id("github-review-release-and-run")
permit (principal, action == Action::"POST", resource == Host::"api.github.com")
when {
  context.path like "/repos/*/pulls/*/reviews" ||
  context.path like "/repos/*/releases" ||
  context.path like "/repos/*/actions/workflows/*/dispatches"
};

@id("github-graphql-held")
permit (principal, action == Action::"POST", resource == Host::"api.github.com")
when { context.path == "/graphql" && context has graphql }
when {
  ["mergePullRequest", "updatePullRequest", "addPullRequestReview", "deleteRef"]
    .contains(context.graphql.field)
};

// Otherwise the agent could push other commits between the approval and the merge.
@id("github-merge-names-head")
@reason("A merge must name the pull request's head commit as `sha`.")
forbid (principal, action == Action::"PUT", resource == Host::"api.github.com")
when { context.path like "/repos/*/pulls/*/merge*" }
unless { context.args has sha && context.args.sha != "" };

@id("github-graphql-merge-names-head")
@reason("A merge must name its head commit: use `gh pr merge --match-head-commit`, or REST with `sha`.")
forbid (principal, action == Action::"POST", resource == Host::"api.github.com")
when { context.path == "/graphql" && context has graphql }
when { context.graphql.field == "mergePullRequest" }
unless {
  // gh's own query. Another might not use the variable.
  context.args has query &&
  context.args.query == "mutation PullRequestMerge($input:MergePullRequestInput!){mergePullRequest(input: $input){clientMutationId}}" &&
  context.args has variables.input.expectedHeadOid &&
  context.args.variables.input.expectedHeadOid != ""
};
