// Plays an application's users with its real client: node users.js APP URL
// Each line of input is {"action": "join" | "check" | "reconnect", "users": [numbers]}. All those users act
// at once, and one line of output gives for each the backend that served it, or "broken: " and why.
import { once } from 'node:events';
import readline from 'node:readline';

const [app, url] = process.argv.slice(2);

// Each of these begins a session. Its check returns the backend, and throws if the session is lost.
const apps = {
  async express(user) {
    let cookie = '';
    const visit = async (method, path) => {
      const response = await fetch(url + path, { method, headers: { cookie } });
      cookie = response.headers.getSetCookie()[0]?.split(';')[0] ?? cookie;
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
    };
  },

  async mcp(user) {
    const { Client } = await import('@modelcontextprotocol/sdk/client/index.js');
    const { StreamableHTTPClientTransport } = await import('@modelcontextprotocol/sdk/client/streamableHttp.js');
    const client = new Client({ name: 'test', version: '1' });
    await client.connect(new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { requestInit: { headers: { Authorization: `Bearer ${user}` } } }));
    return { check: async () => (await client.callTool({ name: 'where' })).content[0].text, leave: () => client.close() };
  },

  async socketio(user) {
    const { io } = await import('socket.io-client');
    const socket = io(url, { forceNew: true, reconnection: false, transports: user % 2 ? ['polling'] : ['polling', 'websocket'] });
    await new Promise((resolve, reject) => socket.on('connect', resolve).on('connect_error', reject));
    return {
      check: async () => (socket.connected ? socket.timeout(20_000).emitWithAck('where') : Promise.reject(new Error('disconnected'))),
      leave: () => socket.close(),
      endsWithItsConnection: true,
    };
  },

  async tus() {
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
