-- Sets, moves, renews or ends pins, each only if the store holds what the caller expects.
-- After the common arguments come six for each pin: digest, from, to, mark, the milliseconds
-- for which it counts as in use, and those of its own life, or 0.
-- It returns the count of the caller's calls, and two texts for each pin. The first has its fate, its
-- mark and the member that it has now, and the second the milliseconds that are left of its own life.
-- JUST_LEARNED is for an id that has not come back yet, and is stored as LEARNED.
local GUESSED, JUST_LEARNED, LEARNED, RETIRED = '?', '+', '!', '-'
local ANY, ANY_UNLESS_MOVED, ANY_AS_MOVE = '\0', '\1', '\2'
local KEPT, CHANGED, REFUSED = '0', '1', '2'
local MOVE_MEMORY = 600000

demand_intact()
local full = begin_writing()
local spare, unused, moved = ring .. ':spare', ring .. ':unused', ring .. ':moved'

-- A retired pin has a negative score, so that counts pass it over and make_room takes it first.
local function list(key, digest, score, life)
  call('ZADD', key, score, digest)
  call('ZREMRANGEBYSCORE', key, -now, now)
  keep(key, life)
end

-- make_room drops pins that were not learned, or else learned ones that never came back.
-- It drops two, as each takes less room than a pin and the news of a login.
local function make_room()
  for _, from in ipairs({spare, unused}) do
    local dropped = call('ZPOPMIN', from, 2)
    for i = 1, #dropped, 2 do
      local key = ring .. ':pin:' .. dropped[i]
      local value = call('GET', key)
      if value and (from == unused or string.sub(value, 1, 1) ~= LEARNED) then
        call('DEL', key)
        call('ZREM', ring .. ':member:' .. string.sub(value, 2), dropped[i])
        call('ZREM', ring .. ':lasting:' .. string.sub(value, 2), dropped[i])
      end
    end
    if #dropped > 0 then
      return true
    end
  end
  return false
end

local function announce(digest, member, mark)
  local number = call('HINCRBY', ring, 'moves', 1)
  call('XADD', ring .. ':moves', 'MAXLEN', '~', full and 1000 or 100000, number .. '-0', digest, member, 'mark', mark)
  call('PEXPIRE', ring .. ':moves', call('PTTL', ring))
end

-- time_left is how long a pin stays in one of its member's sets.
local function time_left(set, member, digest)
  if member == '' then
    return 0
  end
  return math.max(math.abs(tonumber(call('ZSCORE', ring .. set .. member, digest) or 0)) - now, 0)
end

local function swap(digest, from, to, mark, life, own_life)
  local key, just_learned = ring .. ':pin:' .. digest, mark == JUST_LEARNED
  local value = call('GET', key) or ''
  mark = just_learned and LEARNED or mark
  local held_mark, held, member = string.sub(value, 1, 1), string.sub(value, 2), to
  if held == '' and to ~= '' and full and not (mark == LEARNED and make_room()) then
    return REFUSED .. mark .. to, 0
  end

  local overrules = from == held or from == ANY or from == ANY_AS_MOVE or mark ~= GUESSED and held_mark == GUESSED
    or from == ANY_UNLESS_MOVED and not call('ZSCORE', moved, digest)
  if held ~= '' and (held == to or not overrules) then
    member = held
    if held ~= to or mark ~= LEARNED and mark ~= RETIRED then
      mark = held_mark == RETIRED and to ~= '' and mark ~= RETIRED and LEARNED or held_mark
    end
  end

  local held_life = time_left(':lasting:', held, digest)
  own_life = math.max(own_life, held_life)
  if member == '' then
    call('DEL', key)
    call('ZREM', spare, digest)
  elseif to ~= '' then
    life = math.max(life, held_life > 0 and time_left(':member:', held, digest) or call('PTTL', key), 1)
    local whole_life = mark == RETIRED and life or math.max(life, own_life)
    call('SET', key, mark .. member, 'PX', whole_life)
    if own_life > 0 and mark ~= RETIRED then
      list(ring .. ':lasting:' .. member, digest, now + own_life, own_life)
    end
    local score = mark == RETIRED and -(now + life) or now + life
    list(ring .. ':member:' .. member, digest, score, life)
    if mark ~= LEARNED then
      list(spare, digest, score, life)
    elseif held ~= '' and held_mark ~= LEARNED then
      call('ZREM', spare, digest)
    end
    if just_learned and held == '' then
      list(unused, digest, now + whole_life, whole_life)
    elseif held ~= '' and not just_learned then
      call('ZREM', unused, digest)
    end
  end

  if held ~= '' and held ~= member then
    call('ZREM', ring .. ':member:' .. held, digest)
  end
  if held_life > 0 and (held ~= member or mark == RETIRED) then
    call('ZREM', ring .. ':lasting:' .. held, digest)
  end
  if held ~= '' and (held ~= member or (held_mark == RETIRED) ~= (mark == RETIRED)) then
    announce(digest, member, mark)
  end
  -- A Caddy that refills the store may not have heard of this move yet, and must not undo it.
  if member == to and to ~= held and from ~= ANY_UNLESS_MOVED and (held ~= '' or from ~= '' and from ~= to and from ~= ANY) then
    list(moved, digest, now + MOVE_MEMORY, MOVE_MEMORY)
  end
  return (held ~= member and CHANGED or KEPT) .. mark .. member, own_life
end

local answers = {tostring(call('INCR', calls))}
keep(calls, call('PTTL', ring))
for i = 4, #ARGV, 6 do
  local pin, own_life = swap(ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], tonumber(ARGV[i + 4]), tonumber(ARGV[i + 5]))
  answers[#answers + 1] = pin
  answers[#answers + 1] = tostring(own_life)
end
return answers
