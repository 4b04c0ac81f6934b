// Asks for a model that does not exist, and prints each client's status and whether its error has the advice: node unknown.js URL
import Anthropic from '@anthropic-ai/sdk';
import { GoogleGenAI } from '@google/genai';
import { Ollama } from 'ollama';
import OpenAI from 'openai';

const url = process.argv[2];
const chat = { model: 'unknown', messages: [{ role: 'user', content: 'Hello' }] };
const calls = {
  openai: () => new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none' }).chat.completions.create(chat),
  anthropic: () => new Anthropic({ baseURL: url, apiKey: 'none' }).messages.create({ ...chat, max_tokens: 1 }),
  gemini: () => new GoogleGenAI({ apiKey: 'none', httpOptions: { baseUrl: url } }).models.generateContent({ model: chat.model, contents: 'Hello' }),
  ollama: () => new Ollama({ host: url }).chat(chat),
};
for (const [client, call] of Object.entries(calls)) {
  await call().catch((error) => console.log(`${client}:`, error.status ?? error.status_code, error.message.includes('--alias')));
}
