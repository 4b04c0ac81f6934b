// Lists the models behind a URL and uses them: node models.js URL API_KEY, or node models.js URL ollama MODEL...
import { Ollama } from 'ollama';
import OpenAI from 'openai';

setTimeout(() => process.exit(1), 90_000).unref();
const [url, apiKey, ...asked] = process.argv.slice(2);
if (apiKey === 'ollama') {
  const ollama = new Ollama({ host: url });
  console.log('models:', ...(await ollama.list()).models.map((m) => m.name).sort());
  for (const [i, model] of asked.entries()) {
    await ollama.chat({ model, messages: [{ role: 'user', content: `chat ${i}` }], options: { num_predict: 2 } });
  }
  console.log('chats:', asked.length);
} else {
  const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 });
  console.log('models:', ...(await openai.models.list()).data.map((m) => m.id).sort());
  const embeddings = await Promise.all([...'abcdefgh'].map((input) => openai.embeddings.create({ model: 'embed', input })));
  console.log('embeddings:', embeddings.length);
}
