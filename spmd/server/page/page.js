// Text from the model or the user only ever goes into text nodes.
const $ = (id) => document.getElementById(id);
let messages = [];
let answering = null;
let earlier = { time: 0, values: new Map() };

async function call(path, options = {}) {
  const headers = $("key").value ? { Authorization: `Bearer ${$("key").value}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function say(className, textContent = "") {
  return $("chat").appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

async function ask(content) {
  const chat = messages, asked = { role: "user", content };
  say("user", content);
  const reasoning = say("reasoning"), answer = say("assistant");
  answering = new AbortController();
  $("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ messages: [...chat, asked], stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: answering.signal });
    for await (const { error, choices } of events(response)) {
      if (error) throw new Error(error.message);
      const follows = $("chat").scrollHeight - $("chat").scrollTop - $("chat").clientHeight < 120;
      reasoning.textContent += choices[0].delta.reasoning_content ?? "";
      answer.textContent += choices[0].delta.content ?? "";
      if (follows) $("chat").scrollTop = $("chat").scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") say("error", error.message);
  }
  if (answer.textContent) chat.push(asked, { role: "assistant", content: answer.textContent });
  answering = null;
  $("send").textContent = "Send";
}

function showRank(labels, change, values) {
  const label = (name) => labels.match(`\\b${name}="([^"]*)"`)[1];
  const rank = $("ranks").children[label("rank")]
    ?? $("ranks").appendChild($("rank").content.firstElementChild.cloneNode(true));
  rank.querySelector("h2").textContent = `rank ${label("rank")} on ${label("host")} (${label("device")})`;
  const show = (name, part, text = `${Math.round(100 * part)}%`) => {
    rank.querySelector(`.${name}`).value = part;
    rank.querySelector(`.${name} + output`).textContent = text;
  };
  for (const name of ["compute", "sync"]) show(name, Math.min(change(`rank_${name}_seconds_total${labels}`), 1));
  const memory = values.get(`rank_memory_bytes${labels}`);
  show("memory", memory / values.get(`rank_host_memory_bytes${labels}`), `${Math.round(memory / 1e6)} MB`);
}

async function watch() {
  try {
    $("model").textContent ||= (await (await call("v1/models")).json()).data[0].id;
    const text = await (await call("metrics")).text(), time = performance.now() / 1000;
    const values = new Map([...text.matchAll(/^spmd_(.*) (\S+)$/gm)].map(([, name, value]) => [name, +value]));
    const change = (name) => Math.max(values.get(name) - earlier.values.get(name) || 0, 0) / (time - earlier.time);
    for (const name of values.keys())
      if (name.startsWith("rank_memory_bytes")) showRank(name.slice(name.indexOf("{")), change, values);
    earlier = { time, values };
    $("status").textContent = `${values.get("tokens_per_second").toFixed(1)} tokens/s · `
      + `${values.get("requests_running")} running · ${values.get("requests_waiting")} waiting`;
  } catch (error) {
    $("status").textContent = error.message;
  }
  setTimeout(watch, 1000);
}

document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  if ($("message").value.trim()) ask($("message").value);
  $("message").value = "";
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) $("send").click();
});
$("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  $("chat").replaceChildren();
});
watch();
