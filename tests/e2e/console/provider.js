// A real OpenID provider on loopback. It prints its URL, and signs in whatever name is typed.
"use strict";

const http = require("node:http");
const { Provider } = require("oidc-provider");

const people = {
  member: { email: "Member@example.com", email_verified: true, groups: ["staff", "payments"] },
  visitor: { email: "visitor@example.com", email_verified: true, groups: ["guests"] },
  unverified: { email: "boss@example.com", email_verified: false, groups: ["staff"] },
  guest: { email: "José#EXT#@partner.test", email_verified: true },
  namesake: { email: "local@example.com", email_verified: true, groups: ["staff"] },
};

const server = http.createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "tollhouse", client_secret: "a secret", redirect_uris: [process.argv[2]] }],
    claims: { email: ["email", "email_verified"], groups: ["groups"] },
    pkce: { required: () => true },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people[sub] }) }),
  });
  // Its built-in pages would fetch a font from the internet.
  provider.use(async (context, next) => {
    await next();
    if (typeof context.body === "string") context.body = context.body.replace(/@import .*/g, "");
  });
  server.on("request", provider.callback());
  console.log(issuer);
});
