// Official TypeScript clients with default settings, driven as client.py is.
const readline = require("node:readline");

const [kind, base, token, ...servers] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } =
  kind === "first"
    ? {
        ...require("@modelcontextprotocol/sdk/client/index.js"),
        ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
      }
    : require("@modelcontextprotocol/client");

async function main() {
  const clients = {};
  for (const name of servers) {
    const requestInit = { headers: { Authorization: `Bearer ${token}` } };
    clients[name] = new Client({ name: "test", version: "1" });
    await clients[name].connect(
      new StreamableHTTPClientTransport(new URL(`${base}/${name}`), { requestInit }),
    );
  }
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [server, name, args] = JSON.parse(line);
    const answer = name
      ? { result: await clients[server].callTool({ name, arguments: args }) }
      : (await clients[server].listTools()).tools.map((tool) => tool.name);
    console.log(JSON.stringify(answer));
  }
  await Promise.all(Object.values(clients).map((client) => client.close()));
}

main();
