-- Returns the epoch's age in milliseconds, and the live pins of each member that is named after the common arguments.
demand_intact()
local counts = {now - tonumber(call('HGET', ring, 'born') or 0)}
for i = 4, #ARGV do
  counts[#counts + 1] = call('ZCOUNT', ring .. ':member:' .. ARGV[i], now, '+inf')
end
return counts
