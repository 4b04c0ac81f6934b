-- Says that a Caddy is alive, applies its edits of drains, and returns what it has not heard yet.
-- After the common arguments comes a heartbeat in JSON.
local beat = cjson.decode(ARGV[4])
local alive, peers, drains, moves = ring .. ':alive', ring .. ':peers', ring .. ':drains', ring .. ':moves'
local edited, EDIT_MEMORY = ring .. ':edited', 86400000
local news = {full = begin_writing()}

-- A new epoch makes every Caddy offer its pins and drains again.
if not epoch or went_back then
  epoch = beat.fresh
  call('HSET', ring, 'epoch', epoch, 'born', now)
  call('DEL', moves, ring .. ':moved')
end
if went_back then
  call('DEL', drains, edited)
end

local changed = false
call('ZADD', alive, now + beat.life, caddy)
if call('HGET', peers, caddy) ~= beat.peer then
  call('HSET', peers, caddy, beat.peer)
  changed = true
end
for _, id in ipairs(call('ZRANGEBYSCORE', alive, 0, now)) do
  call('ZREM', alive, id)
  call('HDEL', peers, id)
  changed = true
end

local function edit(address, drain)
  if drain == '' then
    call('HDEL', drains, address)
  else
    call('HSET', drains, address, drain)
  end
  if beat.times[address] then
    call('ZADD', edited, beat.times[address], address)
    call('ZREMRANGEBYSCORE', edited, 0, now - EDIT_MEMORY)
  end
  changed = true
end
-- With no other Caddy to vouch for them, stored drains are older than those that this one brings along.
if known_epoch == '' and beat.inherited and call('ZCOUNT', alive, now, '+inf') == 1 then
  call('DEL', drains, edited)
end
-- A Caddy that refills the store may have missed an order, so the latest counts.
if epoch ~= known_epoch then
  for address, drain in pairs(beat.drains) do
    if (beat.times[address] or 0) >= tonumber(call('ZSCORE', edited, address) or 0) then
      edit(address, drain)
    end
  end
end
for address, drain in pairs(beat.edits) do
  edit(address, drain)
end

news.epoch, news.calls = epoch, call('INCR', calls)
news.version = call('HINCRBY', ring, 'version', changed and 1 or 0)
news.outages = call('HINCRBY', ring, 'outages', beat.returned and 1 or 0)
news.last = call('HINCRBY', ring, 'moves', 0)
for _, key in ipairs({ring, alive, peers, drains, edited, moves}) do
  call('PEXPIRE', key, beat.keep)
end
call('PEXPIRE', calls, beat.life > 0 and beat.keep or 0)

local function hash(key)
  local flat, fields = call('HGETALL', key), {}
  for i = 1, #flat, 2 do
    fields[flat[i]] = flat[i + 1]
  end
  return fields
end
if epoch ~= known_epoch or news.version ~= beat.version then
  news.peers, news.drains = hash(peers), hash(drains)
end
if epoch == known_epoch and news.last > beat.last then
  for i, move in ipairs(call('XRANGE', moves, (beat.last + 1) .. '-0', '+', 'COUNT', 5000)) do
    news.moves = news.moves or {}
    news.moves[i] = {number = tonumber(string.match(move[1], '%d+')), digest = move[2][1], member = move[2][2], mark = move[2][4]}
  end
end
return cjson.encode(news)
