// Runs one backend of an application that keeps its state to itself: node server.js APP PORT FOLDER
import { randomUUID } from 'node:crypto';
import http from 'node:http';

const [app, port, folder] = process.argv.slice(2);
const backend = `127.0.0.1:${port}`;
const server = http.createServer();

async function tusServer() {
  const { Server } = await import('@tus/server');
  const { FileStore } = await import('@tus/file-store');
  return new Server({ path: '/files', datastore: new FileStore({ directory: folder }), respectForwardedHeaders: true });
}

const apps = {
  async express(uploads = (_, __, next) => next()) {
    const { default: express } = await import('express');
    const { default: session } = await import('express-session');
    const site = express().all(['/files', '/files/:id'], uploads).use(session({ secret: 'test', resave: false, saveUninitialized: true }));
    site.get('/', (_, res) => res.json({ backend }));
    site.post('/login', (req, res) =>
      req.session.regenerate(() => {
        req.session.user = req.query.user;
        res.json({ backend });
      }),
    );
    site.get('/me', (req, res) => res.json({ backend, user: req.session.user }));
    server.on('request', site);
  },

  async mcp() {
    const { McpServer } = await import('@modelcontextprotocol/sdk/server/mcp.js');
    const { StreamableHTTPServerTransport } = await import('@modelcontextprotocol/sdk/server/streamableHttp.js');
    const sessions = new Map();
    server.on('request', async (req, res) => {
      const id = req.headers['mcp-session-id'];
      let transport = sessions.get(id);
      if (id && !transport) return res.writeHead(404).end('no such session');
      if (!transport) {
        transport = new StreamableHTTPServerTransport({ sessionIdGenerator: randomUUID, onsessioninitialized: (made) => sessions.set(made, transport) });
        const mcp = new McpServer({ name: 'test', version: '1' });
        mcp.registerTool('where', {}, () => ({ content: [{ type: 'text', text: backend }] }));
        await mcp.connect(transport);
      }
      await transport.handleRequest(req, res);
    });
  },

  async mcpsse() {
    const { McpServer } = await import('@modelcontextprotocol/sdk/server/mcp.js');
    const { SSEServerTransport } = await import('@modelcontextprotocol/sdk/server/sse.js');
    const sessions = new Map();
    server.on('request', async (req, res) => {
      if (req.method === 'POST') {
        const transport = sessions.get(new URL(req.url, 'http://any').searchParams.get('sessionId'));
        return transport ? transport.handlePostMessage(req, res) : res.writeHead(404).end('no such session');
      }
      const transport = new SSEServerTransport('/messages', res);
      sessions.set(transport.sessionId, transport);
      const mcp = new McpServer({ name: 'test', version: '1' });
      mcp.registerTool('where', {}, () => ({ content: [{ type: 'text', text: backend }] }));
      await mcp.connect(transport);
    });
  },

  // The revision 2026-07-28 has no sessions. Its SDK leaves the tasks extension to the application.
  async mcptasks() {
    const { Server, createMcpHandler } = await import('@modelcontextprotocol/server');
    const { toNodeHandler } = await import('@modelcontextprotocol/node');
    const { z } = await import('zod');
    const tasks = new Set();
    const handler = createMcpHandler(() => {
      const mcp = new Server({ name: 'test', version: '1' }, { capabilities: { tools: {}, extensions: { 'io.modelcontextprotocol/tasks': {} } } });
      mcp.setRequestHandler('tools/call', () => {
        const taskId = randomUUID();
        tasks.add(taskId);
        return { resultType: 'task', taskId, status: 'working', content: [] };
      });
      mcp.setRequestHandler('tasks/get', { params: z.looseObject({ taskId: z.string() }) }, ({ taskId }) => {
        if (!tasks.has(taskId)) throw new Error('no such task');
        return { taskId, status: 'working', statusMessage: backend };
      });
      return mcp;
    });
    const handle = toNodeHandler(handler);
    server.on('request', (req, res) => handle(req, res.setHeader('Backend', backend)));
  },

  // No server that stores responses runs without a GPU or an account, so this one stands in for it.
  async responses() {
    const { default: express } = await import('express');
    const stored = new Set();
    const make = (prefix) => {
      const id = `${prefix}_${randomUUID()}`;
      stored.add(id);
      return { id, metadata: { backend }, output: [] };
    };
    const site = express().use(express.json());
    site.post('/v1/conversations', (_, res) => res.json(make('conv')));
    site.post('/v1/responses', ({ body }, res) => {
      const earlier = body.previous_response_id ?? body.conversation?.id ?? body.conversation;
      if (earlier && !stored.has(earlier)) return res.status(404).json({});
      if (!body.stream) return res.json(make('resp'));
      res.type('text/event-stream').end(`event: response.created\ndata: ${JSON.stringify({ type: 'response.created', response: make('resp') })}\n\n`);
    });
    site.get(['/v1/responses/:id', '/v1/conversations/:id/items'], (req, res) => res.status(stored.has(req.params.id) ? 200 : 404).json({ data: [], metadata: { backend } }));
    server.on('request', site);
  },

  // One answer that every LLM client can read.
  async llm() {
    const answer = {
      choices: [{ text: backend, message: { content: backend } }],
      content: [{ type: 'text', text: backend }],
      candidates: [{ content: { parts: [{ text: backend }] } }],
      message: { content: backend },
      response: backend,
      metadata: { backend },
    };
    server.on('request', (req, res) => req.resume().on('end', () => res.setHeader('Content-Type', 'application/json').end(JSON.stringify(answer))));
  },

  async site() {
    const tus = await tusServer();
    await apps.express((req, res) => tus.handle(req, res.setHeader('Backend', backend)));
    await apps.socketio();
  },

  async socketio() {
    const { Server } = await import('socket.io');
    new Server(server).on('connection', (socket) => socket.on('where', (answer) => answer(backend)));
  },

  async tus() {
    const tus = await tusServer();
    server.on('request', (req, res) => tus.handle(req, res.setHeader('Backend', backend)));
  },

  async ws() {
    const { WebSocketServer } = await import('ws');
    const rooms = new Map();
    new WebSocketServer({ server }).on('connection', (socket, req) => {
      const room = new URL(req.url, 'http://any').searchParams.get('room');
      if (!rooms.has(room)) rooms.set(room, randomUUID());
      socket.on('error', () => {}).send(JSON.stringify({ backend, instance: rooms.get(room) }));
    });
  },
};

await apps[app]();
// Longer than Caddy keeps an idle connection, so that it never sends a request down one that is closing.
server.keepAliveTimeout = 300_000;
server.listen(port, '127.0.0.1');
process.stdin.on('end', () => process.exit()).resume();
