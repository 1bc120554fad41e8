import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  generateId,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const refusal = (words, status) => Object.assign(new Error(words), { status });

// Throws the server's own words for a refusal.
async function request(url, options) {
  const response = await fetch(url, options).catch((error) => {
    const isUnsent = options?.method === "POST" && error instanceof TypeError;
    throw isUnsent ? refusal("That was not sent.", 0) : error;
  });
  if (response.ok) return response;
  const { detail = response.statusText } = await response.json().catch(() => ({}));
  throw refusal(detail, response.status);
}
const get = async (url) => (await request(url)).json();
const post = (url, options) => request(url, { method: "POST", ...options });

const transport = new DefaultChatTransport({
  fetch: request,
  // The server has the history, and reads only the last message.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
    body: { id, message: messages.at(-1), trigger, messageId },
  }),
});

function App() {
  const [id, setId] = useState();
  const [chats, setChats] = useState([]);
  const listChats = () => get("/api/chats").then(setChats, console.error);
  useEffect(() => {
    onhashchange = () => (location.hash ? setId(location.hash.slice(1)) : location.replace(`#${generateId()}`));
    onhashchange();
  }, []);
  return (
    <>
      <nav>
        <a href="#">+ New chat</a>
        {chats.map((chat) => (
          <a key={chat.id} href={`#${encodeURIComponent(chat.id)}`} aria-current={encodeURIComponent(chat.id) === id}>
            {chat.title || "Photo"}
          </a>
        ))}
      </nav>
      {id && <Chat key={id} id={decodeURIComponent(id)} path={`/api/chat/${id}`} onChange={listChats} />}
    </>
  );
}

function Chat({ id, path, onChange }) {
  const [isLoaded, setLoaded] = useState(false);
  const [fault, setFault] = useState();
  const attempt = (action) => (setFault(), action().catch(setFault));
  const chat = useChat({
    id,
    transport,
    resume: isLoaded,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    // The history has the variants, and the old reply if a new one came to nothing.
    onFinish: ({ isAbort, isError }) => isAbort || isError || attempt(load),
    onError(error) {
      // After a lost connection, any worker can send the answer again.
      if (error instanceof TypeError) setTimeout(() => chat.resumeStream(), 1000);
      // A question that was refused stays on the page, for "Try again".
      else if (!("status" in error) || chat.messages.at(-1)?.role === "assistant") attempt(load);
    },
  });
  const load = async () => chat.setMessages((await get(path)).messages);
  useEffect(() => void onChange(), [chat.status]);
  useEffect(() => {
    load()
      .catch((error) => error.status === 404 || setFault(error)) // A new chat is not stored yet.
      .then(() => setLoaded(true));
  }, []);

  const isBusy = !isLoaded || chat.status === "submitted" || chat.status === "streaming";
  const error = fault ?? chat.error;
  const switchTo = (variant) => attempt(() => post(`${path}/variants/${variant}`).then(load));
  return (
    <main aria-busy={isBusy}>
      <div id="log" role="log">
        <div>
          {chat.messages.map((message) => (
            <Message key={message.id} {...{ chat, message, isBusy, switchTo }} />
          ))}
          {error && (
            <p role="alert">
              {error.message} <button onClick={() => (setFault(), chat.regenerate())}>Try again</button>
            </p>
          )}
        </div>
      </div>
      <Composer {...{ chat, isBusy, attempt }} stop={() => attempt(() => post(`${path}/stop`))} />
    </main>
  );
}

const ENDINGS = { stopped: "Stopped", failed: "Failed", abandoned: "Broke off" };

function Message({ chat, message, isBusy, switchTo }) {
  const { id, role, parts, metadata: { variants = [], status } = {} } = message;
  const place = variants.indexOf(id);
  function edit() {
    const text = prompt("Edit your question", parts.find((part) => part.type === "text")?.text);
    if (text) chat.sendMessage({ text, files: parts.filter((part) => part.type === "file"), messageId: id });
  }
  const arrow = (label, sign, variant) => (
    <button aria-label={label} disabled={isBusy || !variant} onClick={() => switchTo(variant)}>{sign}</button>
  );
  return (
    <article className={role}>
      {parts.map((part, index) => {
        if (part.type === "text") return <p key={index}>{part.text}</p>;
        if (part.type === "file") return <img key={index} src={part.url} alt={part.filename ?? "Photo"} />;
        return isToolUIPart(part) && <Call key={index} {...{ chat, part, isBusy }} />;
      })}
      <footer>
        {status in ENDINGS && <span>{ENDINGS[status]} </span>}
        {variants.length > 1 && (
          <span>
            {arrow("Previous", "‹", variants[place - 1])}
            {place + 1}/{variants.length}
            {arrow("Next", "›", variants[place + 1])}
          </span>
        )}
        <button disabled={isBusy} onClick={role === "user" ? edit : () => chat.regenerate({ messageId: id })}>
          {role === "user" ? "Edit" : "Regenerate"}
        </button>
      </footer>
    </article>
  );
}

function Call({ chat, part, isBusy }) {
  const decide = (approved) => chat.addToolApprovalResponse({ id: part.approval.id, approved });
  const outcomes = { "output-available": "Done", "output-denied": "Denied", "output-error": part.errorText };
  return (
    <section className="call">
      <strong>{getToolName(part)}</strong> <code>{JSON.stringify(part.input)}</code>
      {part.state === "approval-requested" ? (
        <div>
          <button className="main" disabled={isBusy} onClick={() => decide(true)}>Approve</button>
          <button disabled={isBusy} onClick={() => decide(false)}>Deny</button>
        </div>
      ) : (
        <div className="note">{outcomes[part.state] ?? "Working…"}</div>
      )}
    </section>
  );
}

function Composer({ chat, isBusy, attempt, stop }) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState([]);
  function send(event) {
    event.preventDefault();
    if (isBusy || !(text.trim() || files.length)) return;
    attempt(() => chat.sendMessage(text.trim() ? { text, files } : { files }));
    setText("");
    setFiles([]);
  }
  function attach({ target }) {
    const [body] = target.files;
    if (body) attempt(async () => setFiles([await (await post("/api/media", { body })).json()]));
    target.value = "";
  }
  return (
    <form onSubmit={send}>
      <label>
        {files.length ? "1 photo" : "Photo"}
        <input type="file" accept="image/png, image/jpeg, image/webp" onChange={attach} />
      </label>
      <input aria-label="Message" placeholder="Ask, or say “book”" value={text} onChange={(e) => setText(e.target.value)} autoFocus />
      {isBusy ? <button key="stop" type="button" onClick={stop}>Stop</button> : <button className="main">Send</button>}
    </form>
  );
}

createRoot(document.getElementById("root")).render(<App />);
