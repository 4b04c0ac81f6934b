-- Sets, moves, renews or ends pins, each only if the store holds what the caller expects.
-- KEYS[1] is the ring's own key, which begins all its others.
-- ARGV has the caller's epoch, then for each pin: digest, from, to, mark and milliseconds to live.
-- It returns for each pin "1" if it changed and "0" if not, followed by the member that it has now.
local ring, answers = KEYS[1], {}
if redis.call('HGET', ring, 'epoch') ~= ARGV[1] then
  return redis.error_reply('LOST the store has lost its data')
end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

for i = 2, #ARGV, 5 do
  local digest, from, to, mark, life = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], tonumber(ARGV[i + 4])
  local key = ring .. ':pin:' .. digest
  local value = redis.call('GET', key) or ''
  local held, member = string.sub(value, 2), to
  -- "?" marks the ring's choice and "!" a pin that was learned, moved or stored before, which outranks that.
  local outranks = mark == '!' and string.sub(value, 1, 1) == '?'
  if held ~= '' and (held == to or held ~= from) and from ~= '\0' and not outranks then
    member, mark = held, string.sub(value, 1, 1)
  end

  if member == '' then
    redis.call('DEL', key)
  elseif to ~= '' then
    life = math.max(life, redis.call('PTTL', key), 1)
    redis.call('SET', key, mark .. member, 'PX', life)
    local pins = ring .. ':member:' .. member
    redis.call('ZADD', pins, now + life, digest)
    redis.call('ZREMRANGEBYSCORE', pins, 0, now)
    redis.call('PEXPIRE', pins, math.max(life, redis.call('PTTL', pins)))
  end
  if held ~= '' and held ~= member then
    redis.call('ZREM', ring .. ':member:' .. held, digest)
    local move = redis.call('HINCRBY', ring, 'moves', 1)
    redis.call('XADD', ring .. ':moves', 'MAXLEN', '~', 100000, move .. '-0', digest, member)
    redis.call('PEXPIRE', ring .. ':moves', redis.call('PTTL', ring))
  end
  answers[#answers + 1] = (held ~= member and '1' or '0') .. member
end
return answers
