package copies

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
)

// cache is one address, for all rings that have it. It is behind while it has missed a broadcast of any of them.
type cache struct {
	// mu orders the writers of marks. It is taken after the mutex of a ring's backlogs.
	mu sync.Mutex
	// marks is nil while the cache is up to date.
	marks atomic.Pointer[[]mark]
}

// caches finds them by address. It lives on through the reloads of configs that broadcast.
type caches struct{ table intern.Table[string, cache] }

func (all *caches) at(address string) *cache { return all.table.Share(address, new(cache)) }

// mark says that a cache is behind with one ring's broadcasts.
type mark struct {
	backlog *backlog
	// isListed is set while that ring has the cache, and source names the ring's dynamic source, if it has one.
	isListed bool
	source   string
}

func (c *cache) allMarks() []mark {
	if marks := c.marks.Load(); marks != nil {
		return *marks
	}
	return nil
}

// setMark adds, replaces or removes the mark of a backlog.
func (c *cache) setMark(m mark, isBehind bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	marks := slices.DeleteFunc(slices.Clone(c.allMarks()), func(other mark) bool { return other.backlog == m.backlog })
	if isBehind {
		marks = append(marks, m)
	}
	if len(marks) == 0 {
		c.marks.Store(nil)
	} else {
		c.marks.Store(&marks)
	}
}

// content is a cache as one ring sees it. It implements backend.Content.
type content struct {
	cache *cache
	// source names the ring's dynamic source, or is empty.
	source string
}

// heeds reports whether a mark holds for this ring. Once a cache has left the ring that broadcasts, its address
// may serve something else. But a ring with the same dynamic source has only been quicker to see it return.
func (c content) heeds(m mark) bool { return m.isListed || m.source != "" && m.source == c.source }

// IsOutdated implements backend.Content.
func (c content) IsOutdated() bool { return slices.ContainsFunc(c.cache.allMarks(), c.heeds) }

// missed returns the backlogs that keep the cache off this ring.
func (c content) missed() (all []*backlog) {
	for _, m := range c.cache.allMarks() {
		if c.heeds(m) {
			all = append(all, m.backlog)
		}
	}
	return all
}

// Update implements backend.Content.
func (c content) Update(ctx context.Context) error {
	for _, b := range c.missed() {
		if err := b.catchUp(ctx); err != nil {
			return err
		}
	}
	return nil
}
