package redisstore

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	checkEvery = time.Second
	// After it has written its pins again, a Caddy pauses for this many times as long as that took.
	// A server that is too small evicts without end, and must not be kept busy by the mending.
	mendPause = 20
)

// missed has the flags of the pins that are written again after an eviction. One-off keys would only push those out.
const missed = pin.Learned | pin.Returning | pin.Moved

// evictions is what this process knows of the keys that the server has evicted.
type evictions struct {
	checked time.Time
	// counted is the server's own count at the last check. It is unknown on a new connection, which may lead to another server.
	counted      uint64
	countIsKnown bool
	evicted      uint64
	warning      string

	// unmended is set from an eviction until the next pass over the pins begins. unmendedShards is what is left of a pass.
	unmended            bool
	unmendedShards      int
	mendStart, nextMend time.Time
}

func (s *Store) checkMemory() error {
	if time.Since(s.checked) < checkEvery {
		return nil
	}
	text, err := s.run(context.Background(), &s.link, memoryScript).ToString()
	if err == nil {
		s.checked = time.Now()
		s.noteMemory(text)
	}
	return err
}

// noteMemory takes in the answer to INFO.
func (e *evictions) noteMemory(text string) {
	info := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		info[name] = value
	}
	count, err := strconv.ParseUint(info["evicted_keys"], 10, 64)
	evicting := e.countIsKnown && count > e.counted
	if evicting {
		e.evicted += count - e.counted
		e.unmended = true
	}
	e.counted, e.countIsKnown = count, err == nil

	// Some managed servers show no limit, or no policy, and evict all the same.
	policy := info["maxmemory_policy"]
	limit, _ := strconv.ParseUint(info["maxmemory"], 10, 64)
	const advice = "which logs their users out; set its maxmemory-policy to noeviction"
	switch {
	case policy == "noeviction":
		e.warning = ""
	case policy != "" && (limit > 0 || evicting):
		e.warning = fmt.Sprintf("the pin store evicts pins when it is full (%s), %s", policy, advice)
	case evicting:
		e.warning = "the pin store evicts pins when it is full, " + advice
	}
}

// mendEvictions begins or ends a pass over this Caddy's pins, since the server does not say which keys it has evicted.
func (s *Store) mendEvictions() {
	now := time.Now()
	switch {
	case s.unmendedShards+len(s.backlog) > 0:
	case !s.mendStart.IsZero():
		s.nextMend = now.Add(mendPause * now.Sub(s.mendStart))
		s.mendStart = time.Time{}
	case s.unmended && !now.Before(s.nextMend):
		s.unmended = false
		s.unmendedShards = pin.Shards
		s.mendStart = now
	}
}
