-- Cuts some pins down to a shorter life than they were written with, and returns 1 if there may be more.
-- After the common arguments come that life in milliseconds, and the names of the members.
demand_intact()
begin_writing()
local life, left = tonumber(ARGV[4]), 250
for i = 5, #ARGV do
  local pins = ring .. ':member:' .. ARGV[i]
  for _, digest in ipairs(call('ZRANGEBYSCORE', pins, '(' .. (now + life), '+inf', 'LIMIT', 0, left)) do
    local own_end = tonumber(call('ZSCORE', ring .. ':lasting:' .. ARGV[i], digest) or 0)
    call('PEXPIRE', ring .. ':pin:' .. digest, math.max(life, own_end - now))
    call('ZADD', pins, now + life, digest)
    call('ZADD', ring .. ':spare', 'XX', now + life, digest)
    left = left - 1
  end
  if left == 0 then
    return 1
  end
end
return 0
