// Each client asks one question in its API's own way, and returns the backend that answered.
import Anthropic from '@anthropic-ai/sdk';
import { GoogleGenAI } from '@google/genai';
import { Ollama } from 'ollama';
import OpenAI from 'openai';

export function clients(url) {
  const model = 'm';
  const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none', maxRetries: 0 });
  const anthropic = new Anthropic({ baseURL: url, apiKey: 'none', maxRetries: 0 });
  const gemini = new GoogleGenAI({ apiKey: 'none', httpOptions: { baseUrl: url } });
  const ollama = new Ollama({ host: url });
  const messages = (turns) => turns.map((content, i) => ({ role: i % 2 ? 'assistant' : 'user', content }));
  const chat = (system, turns) => ({ messages: [{ role: 'system', content: system }, ...messages(turns)], model });
  const text = (system, turns) => [system, ...turns].join('\n');
  return [
    async (system, turns) => (await openai.chat.completions.create(chat(system, turns))).choices[0].message.content,
    async (system, turns) => (await openai.completions.create({ model, prompt: text(system, turns) })).choices[0].text,
    async (system, turns) => (await openai.completions.create({ model, prompt: [...Buffer.from(text(system, turns))] })).choices[0].text,
    async (system, turns) => (await openai.responses.create({ model, instructions: system, input: messages(turns), store: false })).metadata.backend,
    async (system, turns) => {
      const marked = messages(turns);
      marked.at(-1).content = [{ type: 'text', text: turns.at(-1), cache_control: { type: 'ephemeral' } }];
      return (await anthropic.messages.create({ model, max_tokens: 9, messages: marked, system })).content[0].text;
    },
    async (system, turns) => {
      const contents = turns.map((part, i) => ({ role: i % 2 ? 'model' : 'user', parts: [{ text: part }] }));
      return (await gemini.models.generateContent({ model, contents, config: { systemInstruction: system } })).text;
    },
    async (system, turns) => (await ollama.chat(chat(system, turns))).message.content,
    async (system, turns) => (await ollama.generate({ model, system, prompt: turns.join('\n') })).response,
  ];
}
