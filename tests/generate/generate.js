// Usage: node generate.js < jobs.json. Prints what transformers.js makes of each exported folder.
import { readFileSync } from "node:fs";
import * as js from "@huggingface/transformers";

js.env.allowRemoteModels = false;

const greedy = { max_new_tokens: 10, do_sample: false, eos_token_id: -1 };
const rows = (tensor) => tensor.tolist().map((row) => row.map(Number));

async function generated(loader, folder, texts) {
  const tokenizer = await js.AutoTokenizer.from_pretrained(folder);
  const inputs = Array.isArray(texts)
    ? tokenizer(texts, { padding: true })
    : tokenizer.apply_chat_template([texts], { return_dict: true });
  const model = await loader.from_pretrained(folder);
  return rows(await model.generate({ ...inputs, ...greedy }));
}

const tasks = {
  decoder: (folder, texts) => generated(js.AutoModelForCausalLM, folder, texts),
  t5: (folder, texts) => generated(js.AutoModelForSeq2SeqLM, folder, texts),
  async whisper(folder, sound) {
    const processor = await js.AutoProcessor.from_pretrained(folder);
    const model = await js.AutoModelForSpeechSeq2Seq.from_pretrained(folder);
    return rows(await model.generate({ ...(await processor(Float32Array.from(sound))), ...greedy }));
  },
  async classifier(folder, text) {
    return (await js.pipeline("text-classification", folder))(text);
  },
};

const results = [];
for (const [task, folder, input] of JSON.parse(readFileSync(0, "utf8"))) {
  results.push(await tasks[task](folder, input));
}
console.log(JSON.stringify(results));
