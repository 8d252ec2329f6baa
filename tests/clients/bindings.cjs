// The official JavaScript SDK on one binding. Standard input has the URL, a token, the card's key
// and the folder where the SDK is installed.
const { createPublicKey, randomUUID } = require("node:crypto");

const USAGE = "https://kagent.dev/extensions/usage/v1";
const { url, token, key, modules } = JSON.parse(require("node:fs").readFileSync(0));
const load = require("node:module").createRequire(`${modules}/`);
const { SendMessageRequest, TaskState, verifyAgentCardSignature } = load("@a2a-js/sdk");
const sdk = load("@a2a-js/sdk/client");

const request = (text) =>
  SendMessageRequest.fromJSON({ message: { messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }] } });

function fetchImpl(target, options = {}) {
  const headers = new Headers(options.headers);
  headers.set("authorization", `Bearer ${token}`);
  headers.set("x-forwarded-for", "127.0.0.1");
  return fetch(target, { ...options, headers });
}

async function main(binding) {
  const card = await new sdk.DefaultAgentCardResolver({ fetchImpl }).resolve(`${url}/`);
  const verify = verifyAgentCardSignature(async () => createPublicKey(key));
  await verify(card);
  const seen = { text: "" };
  seen.alteredCardRefused = await verify({ ...card, description: "Another" }).then(() => false, () => true);

  const Transport = binding === "JSONRPC" ? sdk.JsonRpcTransportFactory : sdk.RestTransportFactory;
  const client = await new sdk.ClientFactory({ transports: [new Transport({ fetchImpl })] }).createFromAgentCard(card);
  for await (const { payload } of client.sendMessageStream(request("Hi"))) {
    seen.text += payload.value.artifact?.parts.map((part) => part.content.value).join("") ?? "";
    seen.totalTokens = payload.value.metadata?.[USAGE]?.totalTokens;
    seen.completed = payload.value.status?.state === TaskState.TASK_STATE_COMPLETED;
  }
  for await (const { payload } of client.sendMessageStream(request("Wait"))) {
    if (payload.$case === "task") await client.cancelTask({ id: payload.value.id });
    seen.canceled = payload.value.status?.state === TaskState.TASK_STATE_CANCELED;
  }
  console.log(JSON.stringify(seen));
}

main(process.argv[2]);
