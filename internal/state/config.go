// Package state keeps the rings of the running config: their pools, what is
// known about their members, and what they hand on at a reload.
package state

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"
)

const watchInterval = 200 * time.Millisecond

// Config holds the rings of one Caddy config.
//
// A config may serve requests before it has started, and may still fail after
// that. So it first copies what the live config knows, altering nothing, and
// becomes live only when that one closes.
type Config struct {
	rings     []*Ring
	inherited sync.Once
	watcher   sync.WaitGroup
	stop      chan struct{}
}

var process struct {
	sync.Mutex
	live, successor *Config
}

// Live returns the rings of the running config.
func Live() []*Ring {
	process.Lock()
	defer process.Unlock()
	if process.live == nil {
		return nil
	}
	return process.live.rings
}

// Add returns the ring for a definition. Handlers that define the same ring,
// as a site on two ports does, share it.
func (c *Config) Add(d Definition) (r *Ring, isNew bool, err error) {
	for _, r := range c.rings {
		switch {
		case r.Definition.Name == d.Name && r.Signature == d.Signature:
			r.Server = min(r.Server, d.Server)
			return r, false, nil
		case r.Definition.Name == d.Name && d.Name != "":
			return nil, false, fmt.Errorf("%q also names a ring with other options, upstreams or health checks; give each its own", d.Name)
		}
	}
	r = newRing(d)
	c.rings = append(c.rings, r)
	return r, true, nil
}

// Inherit readies the rings for requests. Call it once all have been added;
// further calls cost one atomic load.
func (c *Config) Inherit() { c.inherited.Do(func() { c.inheritFrom(Live()) }) }

func (c *Config) inheritFrom(earlier []*Ring) {
	// Caddy provisions servers in map order.
	slices.SortStableFunc(c.rings, func(a, b *Ring) int { return cmp.Compare(a.Server, b.Server) })
	configured := make([]string, len(c.rings))
	for i, r := range c.rings {
		configured[i] = r.Definition.Name
	}
	for i, name := range Names(configured) {
		c.rings[i].Name = name
	}
	c.findPredecessors(earlier)
	for _, r := range c.rings {
		r.inherit(time.Now())
	}
}

// Names fills in the names left empty in a config: "default" for a lone one,
// else "ring-1", "ring-2" and so on.
func Names(configured []string) []string {
	names := slices.Clone(configured)
	first := slices.Index(names, "")
	if first >= 0 && !slices.Contains(names[first+1:], "") && !slices.Contains(names, "default") {
		names[first] = "default"
	}
	for i, number := 0, 1; i < len(names); i++ {
		for ; names[i] == ""; number++ {
			if name := "ring-" + strconv.Itoa(number); !slices.Contains(configured, name) {
				names[i] = name
			}
		}
	}
	return names
}

// findPredecessors never goes by a generated name, which an edit can shift to another ring.
func (c *Config) findPredecessors(earlier []*Ring) {
	alone, unclaimed := len(earlier) == 1 && len(c.rings) == 1, slices.Clone(earlier)
	for _, same := range []func(a, b Definition) bool{
		func(a, b Definition) bool { return a.Name == b.Name && (a.Name != "" || a.Signature == b.Signature) },
		func(a, b Definition) bool {
			return (a.Name == "" || b.Name == "") && (alone || a.Signature == b.Signature)
		},
	} {
		for _, r := range c.rings {
			if r.predecessor != nil {
				continue
			}
			if i := slices.IndexFunc(unclaimed, func(old *Ring) bool { return same(old.Definition, r.Definition) }); i >= 0 {
				r.predecessor = unclaimed[i]
				unclaimed = slices.Delete(unclaimed, i, i+1)
			}
		}
	}
}

// Start is called when Caddy has started the config.
func (c *Config) Start() {
	c.Inherit()
	process.Lock()
	defer process.Unlock()
	if process.live != nil {
		process.successor = c
		return
	}
	process.live = c
	c.watch()
}

// StartAlone runs the rings outside any Caddy config, unseen by Live.
func (c *Config) StartAlone() {
	c.inherited.Do(func() { c.inheritFrom(nil) })
	c.watch()
}

// Close ends a config, whether it ran or not. Its rings can still route.
func (c *Config) Close() {
	if c.stop != nil {
		close(c.stop)
		c.watcher.Wait()
	}
	process.Lock()
	defer process.Unlock()
	switch c {
	case process.successor:
		process.successor = nil
	case process.live:
		if process.live, process.successor = process.successor, nil; process.live != nil {
			process.live.watch()
		}
	}
}

func (c *Config) watch() {
	for _, r := range c.rings {
		r.takeOver(time.Now())
	}
	c.stop = make(chan struct{})
	c.watcher.Go(func() {
		ticker := time.NewTicker(watchInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				for _, r := range c.rings {
					r.tick(time.Now())
				}
			case <-c.stop:
				for _, r := range c.rings {
					r.reportReassignments(time.Now(), true)
				}
				return
			}
		}
	})
}
