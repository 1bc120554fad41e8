// Drives the class behind `useChat` against the backend in test_use_chat.py.
import { json } from "node:stream/consumers";

const { address, version, file } = await json(process.stdin);
const sdk = await import(version);
const call = (path, options) => fetch(address + path, options);

// While `trap` is set, it is sprung once a response has passed on its `word`.
let trap;
async function watched(path, options) {
  const response = await call(path, options);
  if (response.status !== 200) return response;
  const watcher = new TransformStream({
    async transform(bytes, controller) {
      controller.enqueue(bytes);
      if (trap && Buffer.from(bytes).includes(trap.word)) {
        const { spring } = trap;
        trap = undefined;
        await spring();
      }
    },
  });
  return new Response(response.body.pipeThrough(watcher), response);
}

class Chat extends sdk.AbstractChat {
  offered = [];

  constructor(id, messages = []) {
    const state = {
      status: "ready",
      messages: structuredClone(messages),
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
      snapshot: (value) => structuredClone(value),
    };
    const onToolCall = ({ toolCall }) => void this.offered.push(toolCall.toolName);
    super({ id, state, onToolCall, transport: new sdk.DefaultChatTransport({ fetch: watched }) });
  }

  async decide(tool, approved) {
    const { approval } = this.lastMessage.parts.findLast((part) => part.type === `tool-${tool}`);
    await this.addToolApprovalResponse({ id: approval.id, approved, reason: "Because" });
  }
}

async function reload(id) {
  const { messages } = await (await call(`/api/chat/${id}`)).json();
  await sdk.validateUIMessages({ messages });
  return new Chat(id, messages);
}

// What the tab shows, what a new one loads, and what that shows after it has resumed.
const seen = {};
async function note(name, chat) {
  const view = ({ messages, offered, error }) =>
    structuredClone({ messages, offered: offered.splice(0), error: error?.message ?? "" });
  const other = await reload(chat.id);
  const loaded = view(other);
  await other.resumeStream();
  seen[name] = { live: view(chat), loaded, resumed: view(other) };
}

async function ask(text, options) {
  const chat = new Chat(text);
  await chat.resumeStream();
  await chat.sendMessage({ text, ...options });
  await note(text, chat);
  return chat;
}

await ask("research");
await ask("cut off");
await ask("fail");

let chat = await ask("book");
await chat.decide("book", true);
await chat.decide("pay", false);
await chat.sendMessage();
await note("decided", chat);

chat = await ask("book one by one");
await chat.decide("book", true);
await chat.sendMessage();
chat = await reload(chat.id);
await chat.decide("pay", true);
await chat.sendMessage();
await note("decided one by one", chat);

chat = await ask("book and leave");
await chat.sendMessage({ text: "Never mind" });
await note("lapsed", chat);

chat = await ask("locate");
await chat.addToolOutput({ tool: "locate", toolCallId: "locate", output: { city: "Porto" } });
await chat.sendMessage();
await note("located", chat);

chat = await ask("locate and book");
await chat.addToolOutput({ tool: "locate", toolCallId: "locate", state: "output-error", errorText: "No signal" });
await chat.decide("book", true);
await chat.decide("pay", true);
await chat.sendMessage();
await note("located and decided", chat);

trap = { word: "tool-input-delta", spring: () => call("/api/chat/wait/stop", { method: "POST" }) };
await ask("wait");

chat = new Chat("lost");
trap = { word: "text-delta", spring: () => Promise.reject(new TypeError("network error")) };
await chat.sendMessage({ text: "research" });
if (chat.status !== "error") throw new Error("the connection was not lost");
await chat.resumeStream();
await note("lost", chat);

chat = await ask("photo", { files: [file] });
await chat.sendMessage({ text: "Look", files: [file], messageId: chat.messages[0].id });
chat = await reload(chat.id);
const [{ id, parts }] = chat.messages;
await chat.sendMessage({ text: "Watch", files: [parts[0]], messageId: id });
await chat.regenerate();
await chat.regenerate();
await note("edited", chat);

console.log(JSON.stringify(seen));
