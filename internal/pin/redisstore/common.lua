-- Every script begins with this. KEYS[1] is the ring's own key, which begins all its others.
-- KEYS[2] never exists. That makes a Cluster refuse the script while the ring's slot is half moved.
-- ARGV has the Caddy's id, the epoch that it knows, and how many of its calls the store has confirmed.
local ring, caddy, known_epoch = KEYS[1], ARGV[1], ARGV[2]
local calls = ring .. ':calls:' .. caddy

-- Redis does not say which command of a script it has refused.
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) == 'table' and reply.err then
    error(reply.err .. ' (in ' .. command .. ')', 0)
  end
  return reply
end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local epoch = call('HGET', ring, 'epoch')

-- A snapshot or a lagging replica has the epoch, but has missed some of this Caddy's calls.
local went_back = epoch == known_epoch and tonumber(call('GET', calls) or 0) < tonumber(ARGV[3])

local function demand_intact()
  if epoch ~= known_epoch or went_back then
    error('the store has lost data', 0)
  end
end

-- begin_writing reports whether the server is full. Redis refuses only a
-- script's first write for that, and never a DEL, so whatever follows is let through.
local function begin_writing()
  local reply = redis.pcall('SET', ring .. ':room', '', 'PX', 1000)
  call('DEL', ring .. ':room')
  local full = reply.err ~= nil and string.find(reply.err, 'OOM', 1, true) ~= nil
  if reply.err and not full then
    error(reply.err .. ' (in SET)', 0)
  end
  return full
end

local function keep(key, life)
  call('PEXPIRE', key, math.max(life, call('PTTL', key)))
end

