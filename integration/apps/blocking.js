// Runs an app with logins in its memory, whose event loop a user can block: node blocking.js PORT FOLDER
import { randomUUID } from 'node:crypto';
import fs from 'node:fs';
import http from 'node:http';

const [port, folder] = process.argv.slice(2);
const sessions = new Set();

// Says that the event loop is blocked, and keeps it so until the test releases it. It takes no CPU from other tests.
function stayBusy() {
  fs.writeFileSync(`${folder}/busy-${process.pid}`, '');
  const neverSignalled = new Int32Array(new SharedArrayBuffer(4));
  while (!fs.existsSync(`${folder}/release`)) Atomics.wait(neverSignalled, 0, 0, 20);
}

const server = http.createServer((req, res) => {
  const path = req.url.split('?')[0];
  const session = /\bsid=([^;]+)/.exec(req.headers.cookie ?? '')?.[1];
  if (path === '/login') {
    const id = randomUUID();
    sessions.add(id);
    res.setHeader('Set-Cookie', `sid=${id}`);
  } else if (path !== '/' && !sessions.has(session)) {
    res.statusCode = 401;
  } else if (path === '/busy') {
    stayBusy();
  }
  res.end(`127.0.0.1:${port}`);
});
// Longer than Caddy keeps an idle connection, so that it never sends a request down one that is closing.
server.keepAliveTimeout = 300_000;
server.listen(port, '127.0.0.1');
process.stdin.on('end', () => process.exit()).resume();
