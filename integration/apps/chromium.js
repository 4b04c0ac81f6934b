// Plays one scene in Chromium, and prints what each user saw: node chromium.js CHROMIUM SCENE PORT FOLDER
import { createInterface } from 'node:readline';
import { mkdirSync, writeFileSync } from 'node:fs';
import { chromium } from 'playwright-core';

const [executablePath, scene, port, folder] = process.argv.slice(2);
const users = 8;
const at = (host, path) => `https://${host}.test:${port}${path}`;
// No name but the test's own resolves.
const args = ['--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND', '--ignore-certificate-errors', '--disable-quic'];

async function withProfile(work) {
  const context = await chromium.launchPersistentContext(folder, { executablePath, args });
  await work(context, await context.newPage());
  await context.close();
}

const text = async (page, url) => (await page.goto(url)).text();

// Each user has a domain of their own, so that one profile serves for all.
async function each(step) {
  for (let user = 0; user < users; user++) await step(`shop${user}`);
}

const scenes = {
  subdomains: () =>
    withProfile((_, page) =>
      each(async (shop) => {
        await page.goto(at(`www.${shop}`, '/'));
        await page.goto(at(`www.${shop}`, `/login?Domain=${shop}.test`));
        console.log(await text(page, at(`admin.${shop}`, '/me')));
      }),
    ),

  frame() {
    mkdirSync(`${folder}/Default`);
    writeFileSync(`${folder}/Default/Preferences`, JSON.stringify({ profile: { cookie_controls_mode: 1, block_third_party_cookies: true } }));
    return withProfile(async (_, page) => {
      const framed = async (url) => {
        await page.goto(at('portal', `/frame?${url}`));
        return page.frames()[1].textContent('body');
      };
      await framed(at('blocked', '/login?Secure&SameSite=None'));
      if ((await framed(at('blocked', '/me'))) === 'ok') console.log('third-party cookies are not blocked');
      await each(async (shop) => {
        await framed(at(shop, '/login?Secure&SameSite=None&Partitioned'));
        console.log(await framed(at(shop, '/me')));
      });
    });
  },

  signOn: () =>
    withProfile((_, page) =>
      each(async (shop) => {
        await page.goto(at(shop, '/login?Secure&SameSite=None'));
        await page.goto(at('portal', `/form?${at(shop, '/me')}`));
        await Promise.all([page.waitForURL(at(shop, '/me')), page.click('button')]);
        console.log(await page.textContent('body'));
      }),
    ),

  async restart() {
    await withProfile((_, page) => each((shop) => page.goto(at(shop, '/login?Max-Age=1209600'))));
    await withProfile((_, page) => each(async (shop) => console.log(await text(page, at(shop, '/me')))));
  },

  tabs: () =>
    withProfile(async (context) => {
      const tabs = await Promise.all([1, 2, 3, 4].map(() => context.newPage()));
      await each(async (shop) => {
        await Promise.all(tabs.map((tab, i) => tab.goto(at(shop, i ? `/slow?${i}` : '/login'))));
        console.log(await text(tabs[0], at(shop, '/me')));
      });
    }),

  // The test deploys between the two lines that it reads and writes.
  vite: () =>
    withProfile(async (context, oldTab) => {
      const version = async (tab) => (await tab.goto(at('shop', '/')), tab.evaluate('version'));
      console.log(await version(oldTab));
      await new Promise((resolve) => createInterface({ input: process.stdin }).once('line', resolve));
      console.log(await version(await context.newPage()), await oldTab.evaluate('lazy()'), await version(oldTab));
      process.stdin.destroy();
    }),
};

await scenes[scene]();
