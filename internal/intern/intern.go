// Package intern shares one value among all who ask for it by the same key, for as long as any of them holds it.
package intern

import (
	"runtime"
	"sync"
	"weak"
)

// Table maps keys to values without keeping the values alive. Its zero value is ready for use.
type Table[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]weak.Pointer[V]
}

// Find returns the key's value, or nil.
func (t *Table[K, V]) Find(key K) *V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.values[key].Value()
}

// Share returns the key's value, which is the given one if it has none.
func (t *Table[K, V]) Share(key K, value *V) *V {
	t.mu.Lock()
	defer t.mu.Unlock()
	if shared := t.values[key].Value(); shared != nil {
		return shared
	}
	if t.values == nil {
		t.values = map[K]weak.Pointer[V]{}
	}
	t.values[key] = weak.Make(value)
	runtime.AddCleanup(value, t.forget, key)
	return value
}

func (t *Table[K, V]) forget(key K) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values[key].Value() == nil {
		delete(t.values, key)
	}
}
