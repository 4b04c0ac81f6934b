// Pages through the models behind a URL with Anthropic's client: node pages.js URL
import Anthropic from '@anthropic-ai/sdk';

const anthropic = new Anthropic({ baseURL: process.argv[2], apiKey: 'none', maxRetries: 0 });
for (const limit of [undefined, 4]) {
  const ids = [];
  for await (const model of anthropic.models.list({ limit })) {
    // The bound ends a list that would go on for ever.
    if (ids.push(model.id) > 100) break;
  }
  console.log(`by ${limit ?? 'default'}:`, ...ids);
}
