// Runs one backend of an application that keeps its state to itself: node server.js APP PORT FOLDER
import { randomUUID } from 'node:crypto';
import http from 'node:http';

const [app, port, folder] = process.argv.slice(2);
const backend = `127.0.0.1:${port}`;
const server = http.createServer();

const apps = {
  async express() {
    const { default: express } = await import('express');
    const { default: session } = await import('express-session');
    const site = express().use(session({ secret: 'test', resave: false, saveUninitialized: true }));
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

  async socketio() {
    const { Server } = await import('socket.io');
    new Server(server).on('connection', (socket) => socket.on('where', (answer) => answer(backend)));
  },

  async tus() {
    const { Server } = await import('@tus/server');
    const { FileStore } = await import('@tus/file-store');
    const tus = new Server({ path: '/files', datastore: new FileStore({ directory: folder }), respectForwardedHeaders: true });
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
