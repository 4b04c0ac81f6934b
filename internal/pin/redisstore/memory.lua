-- Returns what the server says of its memory, or nothing if the user may not ask. As a script, it reaches the server that has the ring's keys.
-- Managed servers often forbid CONFIG, and allow INFO.
local memory, stats = redis.pcall('INFO', 'memory'), redis.pcall('INFO', 'stats')
if type(memory) ~= 'string' or type(stats) ~= 'string' then
  return ''
end
return memory .. stats
