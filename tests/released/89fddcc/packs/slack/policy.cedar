// Slack's Web API: reading and reacting pass, and a message waits for a person.
// Slack takes a method by GET as well as by POST, so only the methods named here are permitted.
// EDIT: to keep it to some agents, write `principal in Group::"support"` in place of `principal`.

@id("slack-read")
permit (principal, action in [Action::"GET", Action::"POST"], resource == Host::"slack.com")
when {
  [
    "/api/auth.test", "/api/chat.getPermalink", "/api/conversations.history",
    "/api/conversations.info", "/api/conversations.list", "/api/conversations.members",
    "/api/conversations.replies", "/api/reactions.get", "/api/search.messages", "/api/users.info",
    "/api/users.list", "/api/users.lookupByEmail"
  ].contains(context.path)
};

@id("slack-react")
permit (principal, action == Action::"POST", resource == Host::"slack.com")
when { ["/api/reactions.add", "/api/reactions.remove"].contains(context.path) };

@id("slack-post")
permit (principal, action == Action::"POST", resource == Host::"slack.com")
when {
  [
    "/api/chat.postMessage", "/api/chat.postEphemeral", "/api/chat.scheduleMessage",
    "/api/chat.update", "/api/chat.delete"
  ].contains(context.path)
};
