// Plays an application's users with its real client: node users.js APP URL
// Each line of input is {"action": "join" | "check" | "reconnect", "users": [numbers]}. All those users act
// at once, and one line of output gives for each the backend that served it, or "broken: " and why.
import { once } from 'node:events';
import readline from 'node:readline';

const [app, url] = process.argv.slice(2);

// Each of these begins a session. Its check returns the backend, and throws if the session is lost.
const apps = {
  async express(user) {
    const jar = new Map();
    // Caddy takes first requests with one address and one User-Agent for those of one browser.
    const headers = () => ({ cookie: [...jar.values()].join('; '), 'user-agent': `browser ${user}` });
    const visit = async (method, path) => {
      const response = await fetch(url + path, { method, headers: headers() });
      for (const line of response.headers.getSetCookie()) jar.set(line.split('=')[0], line.split(';')[0]);
      return response.json();
    };
    await visit('GET', '/');
    await visit('POST', `/login?user=${user}`);
    return {
      async check() {
        const me = await visit('GET', '/me');
        if (me.user !== String(user)) throw new Error('logged out');
        return me.backend;
      },
      headers,
    };
  },

  async mcp() {
    const { Client } = await import('@modelcontextprotocol/sdk/client/index.js');
    const { StreamableHTTPClientTransport } = await import('@modelcontextprotocol/sdk/client/streamableHttp.js');
    const client = new Client({ name: 'test', version: '1' });
    await client.connect(new StreamableHTTPClientTransport(new URL(`${url}/mcp`)));
    return { check: async () => (await client.callTool({ name: 'where' })).content[0].text, leave: () => client.close() };
  },

  async mcpsse() {
    const { Client } = await import('@modelcontextprotocol/sdk/client/index.js');
    const { SSEClientTransport } = await import('@modelcontextprotocol/sdk/client/sse.js');
    const client = new Client({ name: 'test', version: '1' });
    await client.connect(new SSEClientTransport(new URL(`${url}/sse`)));
    client.onerror = () => client.close();
    return { check: async () => (await client.callTool({ name: 'where' })).content[0].text, leave: () => client.close(), endsWithItsConnection: true };
  },

  async mcptasks() {
    const { Client, StreamableHTTPClientTransport } = await import('@modelcontextprotocol/client');
    const { z } = await import('zod');
    const client = new Client({ name: 'test', version: '1' }, { versionNegotiation: { mode: { pin: '2026-07-28' } } });
    client.acceptResultType('tools/call', 'task');
    let listener;
    const noteListener = async (target, init) => {
      const response = await fetch(target, init);
      if (new Headers(init.headers).get('Mcp-Method') === 'subscriptions/listen') listener = response.headers.get('Backend');
      return response;
    };
    await client.connect(new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { fetch: noteListener }));
    const { taskId } = await client.request({ method: 'tools/call', params: { name: 'work' } }, z.looseObject({}));
    return {
      async check() {
        const { statusMessage: backend } = await client.request({ method: 'tasks/get', params: { taskId } }, z.looseObject({}));
        const subscription = await client.listen({ taskIds: [taskId] });
        await subscription.close();
        if (listener !== backend) throw new Error(`the task is on ${backend} and its listener on ${listener}`);
        return backend;
      },
      leave: () => client.close(),
    };
  },

  async responses(user) {
    const { default: OpenAI } = await import('openai');
    const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none', maxRetries: 0 });
    const conversation = user % 3 ? undefined : (await client.conversations.create({})).id;
    let previous;
    return {
      async check() {
        const history = conversation ? { conversation: user % 2 ? conversation : { id: conversation } } : { previous_response_id: previous };
        const answer = await client.responses.create({ model: 'm', input: `Go on, ${user}.`, stream: user % 2 === 0, ...history });
        previous = answer.id;
        if (!previous) for await (const event of answer) previous = event.response.id;
        if (conversation) await client.conversations.items.list(conversation);
        return (await client.responses.retrieve(previous)).metadata.backend;
      },
    };
  },

  // Each check is one more turn. All chats open alike, but for the system prompt.
  async llm(user) {
    const ask = (await import('./llm.js')).clients(url)[user % 8];
    const system = `${user}: ${'Answer briefly. '.repeat(200)}`;
    const turns = ['Hello'];
    return {
      async check() {
        const backend = await ask(system, [...turns]);
        turns.push('Yes.', 'Go on.');
        return backend;
      },
    };
  },

  // Odd users send their login cookie along, as a browser does. Even ones have clients that keep none.
  async site(user) {
    const login = await apps.express(user);
    const headers = user % 2 ? login.headers() : {};
    const parts = [login, await apps.socketio(user >> 1, headers), await apps.tus(user, headers)];
    return {
      async check() {
        const backends = await Promise.all(parts.map((part) => part.check()));
        if (user % 2 && new Set(backends).size > 1) throw new Error(`one browser is on ${backends}`);
        return [...new Set(backends)].join(' ');
      },
      leave: parts[1].leave,
      endsWithItsConnection: true,
    };
  },

  async socketio(user, extraHeaders = {}) {
    const { io } = await import('socket.io-client');
    const socket = io(url, { extraHeaders, forceNew: true, reconnection: false, transports: user % 2 ? ['polling'] : ['polling', 'websocket'] });
    await new Promise((resolve, reject) => socket.on('connect', resolve).on('connect_error', reject));
    return {
      check: async () => (socket.connected ? socket.timeout(20_000).emitWithAck('where') : Promise.reject(new Error('disconnected'))),
      leave: () => socket.close(),
      endsWithItsConnection: true,
    };
  },

  async tus(_, headers = {}) {
    const { Upload } = await import('tus-js-client');
    const file = Buffer.alloc(64_000);
    let uploadUrl = null;
    let sent = 0;
    return {
      // Each check resumes the upload and sends one more chunk.
      check: () =>
        new Promise((resolve, reject) => {
          let backend;
          const upload = new Upload(file, {
            endpoint: uploadUrl ? null : `${url}/files`,
            uploadUrl,
            headers,
            chunkSize: 500,
            retryDelays: null,
            onAfterResponse: (_, response) => void (backend = response.getHeader('backend')),
            onError: reject,
            onChunkComplete(_, accepted) {
              [uploadUrl, sent] = [upload.url, sent + 500];
              upload.abort().then(() => (accepted === sent ? resolve(backend) : reject(new Error(`${accepted} of ${sent} bytes`))));
            },
          });
          upload.start();
        }),
    };
  },

  // Odd users upload in three parts at once, and every other pair gets ids with a slash. Each check is a download.
  async tusd(user) {
    const { Upload } = await import('tus-js-client');
    const file = `${user} `.repeat(3000);
    const metadata = user & 2 ? { project: 'project1' } : {};
    const uploadUrl = await new Promise((resolve, reject) => {
      const upload = new Upload(Buffer.from(file), {
        endpoint: `${url}/files/`,
        headers: { 'User-Agent': `user ${user}` },
        parallelUploads: user & 1 ? 3 : 1,
        metadata,
        metadataForPartialUploads: metadata,
        retryDelays: null,
        onError: reject,
        onSuccess: () => resolve(upload.url),
      });
      upload.start();
    });
    return {
      async check() {
        const response = await fetch(uploadUrl);
        if ((await response.text()) !== file) throw new Error(`${uploadUrl} gave ${response.status} and not the file`);
        return response.headers.get('Backend');
      },
    };
  },

  async ws(room) {
    const { WebSocket } = await import('ws');
    const enter = async () => {
      const socket = new WebSocket(`${url.replace('http', 'ws')}/?room=${room}`);
      const [greeting] = await once(socket, 'message');
      return { socket: socket.on('error', () => {}), ...JSON.parse(greeting) };
    };
    const host = await enter();
    return {
      async check() {
        const guest = await enter();
        guest.socket.close();
        if (guest.instance !== host.instance) throw new Error('the room is split');
        return guest.backend;
      },
      leave: () => host.socket.close(),
    };
  },
};

const sessions = new Map();

async function act(action, user) {
  if (action === 'join' || (action === 'reconnect' && sessions.get(user).endsWithItsConnection)) {
    await sessions.get(user)?.leave?.();
    sessions.set(user, await apps[app](user));
  }
  return sessions.get(user).check();
}

for await (const line of readline.createInterface({ input: process.stdin })) {
  const { action, users } = JSON.parse(line);
  const timeout = () => new Promise((resolve) => setTimeout(resolve, 40_000, 'broken: no answer'));
  const results = users.map((user) => Promise.race([act(action, user).catch((error) => `broken: ${error.message}`), timeout()]));
  console.log(JSON.stringify(await Promise.all(results)));
}
process.exit();
