-- Says that a Caddy is alive, applies its edits of drains, and returns what it has not heard yet.
-- KEYS[1] is the ring's own key, which begins all its others. ARGV[1] is a heartbeat in JSON.
local ring, beat = KEYS[1], cjson.decode(ARGV[1])
local alive, peers, drains, moves = ring .. ':alive', ring .. ':peers', ring .. ':drains', ring .. ':moves'
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- This comes first because a full server refuses a script only at its first write.
redis.call('ZADD', alive, now + beat.life, beat.id)
if redis.call('HSETNX', ring, 'epoch', beat.fresh) == 1 then
  redis.call('DEL', moves)
end

local changed = false
if redis.call('HGET', peers, beat.id) ~= beat.peer then
  redis.call('HSET', peers, beat.id, beat.peer)
  changed = true
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', alive, 0, now)) do
  redis.call('ZREM', alive, id)
  redis.call('HDEL', peers, id)
  changed = true
end

local epoch = redis.call('HGET', ring, 'epoch')
local function edit(edits)
  for address, drain in pairs(edits) do
    if drain == '' then
      redis.call('HDEL', drains, address)
    else
      redis.call('HSET', drains, address, drain)
    end
    changed = true
  end
end
if epoch ~= beat.epoch then
  edit(beat.drains)
end
edit(beat.edits)

local version = redis.call('HINCRBY', ring, 'version', changed and 1 or 0)
local last = redis.call('HINCRBY', ring, 'moves', 0)
for _, key in ipairs({ring, alive, peers, drains, moves}) do
  redis.call('PEXPIRE', key, beat.keep)
end

local news = {epoch = epoch, version = version, last = last}
local function hash(key)
  local flat, fields = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do
    fields[flat[i]] = flat[i + 1]
  end
  return fields
end
if epoch ~= beat.epoch or version ~= beat.version then
  news.peers, news.drains = hash(peers), hash(drains)
end
if epoch == beat.epoch and last > beat.last then
  for i, move in ipairs(redis.call('XRANGE', moves, (beat.last + 1) .. '-0', '+', 'COUNT', 5000)) do
    news.moves = news.moves or {}
    news.moves[i] = {number = tonumber(string.match(move[1], '%d+')), digest = move[2][1], member = move[2][2]}
  end
end
return cjson.encode(news)
