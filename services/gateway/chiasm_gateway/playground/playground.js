// Everything from a user or a model enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

let history = [];
let attached = []; // {name, url, isVideo}
let running = null; // the AbortController of the answer being written

async function call(path, body, signal) {
  const key = byId("key").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401) byId("key-field").hidden = false;
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `HTTP ${response.status}`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    byId("model").replaceChildren(...data.map((model) => new Option(model.id)));
    byId("notice").textContent = data.length ? "" : "No model is ready yet.";
    if (!data.length) setTimeout(listModels, 1000);
  } catch (error) {
    byId("notice").textContent = error.message;
  }
}

async function attach(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    await new Promise((done) => Object.assign(reader, { onloadend: done }).readAsDataURL(file));
    if (reader.error) byId("notice").textContent = `${file.name} cannot be read.`;
    else attached.push({ name: file.name, url: reader.result, isVideo: file.type.startsWith("video/") });
  }
  showAttached();
}

const thumbnail = ({ name, url, isVideo }) =>
  isVideo ? make("span", { textContent: `▶ ${name}` }) : make("img", { src: url, alt: name });

function showAttached() {
  const buttons = attached.map((attachment) => {
    const button = make("button", { type: "button", title: `Remove ${attachment.name}` });
    button.onclick = () => {
      attached = attached.filter((other) => other !== attachment);
      showAttached();
    };
    button.append(thumbnail(attachment));
    return button;
  });
  byId("attached").replaceChildren(...buttons);
}

function showExplanation(panel, seen) {
  const describe = (item, unit) =>
    [`${item.width}×${item.height}`, `${unit} ${item[unit]}`, `tokens ${item.tokens}`, ...item.corrections].join(", ");
  const sampling = Object.entries(seen.sampling).filter(([, value]) => typeof value === "number");
  const facts = [
    ["Prompt", `${seen.prompt_tokens} tokens, fingerprint ${seen.prompt_fingerprint}`],
    ...seen.images.map((image, index) => [`Image ${index + 1}`, describe(image, "tiles")]),
    ...seen.videos.map((video, index) => [`Video ${index + 1}`, describe(video, "frames")]),
    ["Stops at", seen.stop_tokens.map((token) => token.text).join(" ")],
    ["Sampling", sampling.map((entry) => entry.join(" ")).join(", ")],
    ["Reasoning", seen.reasoning.parser ? `${seen.reasoning.markers.join(" … ")}, ${seen.reasoning.state}` : "none"],
  ];
  panel.querySelector("pre").textContent = seen.prompt;
  for (const [name, value] of facts) {
    panel.querySelector("dl").append(make("dt", { textContent: name }), make("dd", { textContent: value }));
  }
  panel.hidden = false;
}

function describeTimings({ sent, firstToken, ended }, usage, finishReason) {
  const rate = (usage.completion_tokens - 1) / ((ended - firstToken) / 1000);
  return [
    `First token after ${((firstToken - sent) / 1000).toFixed(2)} s`,
    rate > 0 && rate < Infinity && `${rate.toFixed(0)} tokens/s`,
    `${usage.prompt_tokens} prompt tokens (${usage.prompt_tokens_details.cached_tokens} cached)`,
    `${usage.completion_tokens} generated`,
    finishReason === "length" && "cut off at the token limit",
  ].filter(Boolean).join(" · ");
}

/** Streams the answer into `view`. */
async function answer(request, view, signal) {
  const [reasoningPanel, text] = [".reasoning", ".answer"].map((selector) => view.querySelector(selector));
  showExplanation(view.querySelector(".seen"), await (await call("v1/explain", request, signal)).json());

  const times = { sent: performance.now() };
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  let finishReason;
  for await (const { choices, usage } of chunksOf(await call("v1/chat/completions", streamed, signal))) {
    const turns = byId("turns");
    const isFollowing = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 80;
    const { reasoning, content } = choices[0]?.delta ?? {};
    times.firstToken ??= times.ended = performance.now();
    finishReason = choices[0]?.finish_reason ?? finishReason;
    text.classList.remove("waiting");
    if (reasoning) {
      reasoningPanel.hidden = false;
      reasoningPanel.querySelector("p").append(reasoning);
    }
    if (content && !text.textContent) {
      reasoningPanel.open = false;
      reasoningPanel.querySelector("summary").textContent = `Thought for ${((performance.now() - times.firstToken) / 1000).toFixed(1)} s`;
    }
    if (content) text.append(text.textContent ? content : content.trimStart());
    if (usage) {
      times.ended = performance.now();
      view.querySelector(".timings").textContent = describeTimings(times, usage, finishReason);
    }
    if (isFollowing) turns.scrollTop = turns.scrollHeight;
  }
}

async function send() {
  const [question, attachments, conversation] = [byId("question").value, attached, history];
  if (!question.trim() && !attachments.length) return;
  const detail = byId("low-detail").checked ? "low" : "auto";
  const content = attachments.map(({ url, isVideo }) => {
    const type = isVideo ? "video_url" : "image_url";
    return { type, [type]: { url, detail } };
  });
  const message = { role: "user", content: question ? [...content, { type: "text", text: question }] : content };
  const request = {
    model: byId("model").value || null,
    messages: [...conversation, message],
    temperature: byId("temperature").valueAsNumber, // when empty it is NaN, which JSON writes as null
    max_tokens: byId("max-tokens").valueAsNumber,
  };

  const view = byId("exchange").content.firstElementChild.cloneNode(true);
  view.querySelector(".images").append(...attachments.map(thumbnail));
  view.querySelector(".question p").textContent = question;
  byId("turns").append(view);
  view.scrollIntoView({ block: "end" });
  [byId("question").value, attached, running, byId("send").textContent] = ["", [], new AbortController(), "Stop"];
  showAttached();

  try {
    await answer(request, view, running.signal);
  } catch (error) {
    view.querySelector(".error").textContent = error.name === "AbortError" ? "Stopped." : error.message;
  }
  view.querySelector(".answer").classList.remove("waiting");
  // A question with no answer stays out of the history, or a bad image would fail every later one.
  // It goes back into the form, to be corrected.
  const answerText = view.querySelector(".answer").textContent;
  if (answerText) conversation.push(message, { role: "assistant", content: answerText });
  else if (!byId("question").value && !attached.length) [byId("question").value, attached] = [question, attachments];
  showAttached();
  [running, byId("send").textContent] = [null, "Send"];
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
};
byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
};
byId("key").onchange = listModels;
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));
document.onpaste = (event) => attach(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach(event.dataTransfer.files);
};

listModels();
