package ring

import (
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// Caddy is the rendezvous hashing of Caddy's header, query, uri_hash and
// client_ip_hash policies. An identity is a dial address and a weight is 1 or 0.
// A lookup hashes the key once per member.
func Caddy() Layout { return caddyLayout{} }

type caddyLayout struct{}

func (caddyLayout) String() string { return "caddy" }

func (caddyLayout) measure(m Member) (weight, points float64, err error) {
	if m.Weight != 0 && m.Weight != 1 {
		return 0, 0, fmt.Errorf("layout caddy cannot honour the weight %v; remove it or use layout native", m.Weight)
	}
	return m.Weight, m.Weight, nil
}

func (caddyLayout) arrange(members []Member, points []int) order {
	all := make(rendezvous, len(members))
	for i, m := range members {
		all[i] = contender{i, m.Identity}
	}
	return all.keeping(points)
}

type contender struct {
	member   int
	identity string
}

type rendezvous []contender

// scorer hashes identity+key without allocating.
type scorer struct {
	key string
	// joined ends in the key, if it fits, so that only the identity is copied for each member.
	joined [256]byte
}

func (s *scorer) reset(key string) {
	s.key = key
	if start := len(s.joined) - len(key); start >= 0 {
		copy(s.joined[start:], key)
	}
}

func (s *scorer) score(identity string) uint64 {
	if start := len(s.joined) - len(s.key) - len(identity); start >= 0 {
		copy(s.joined[start:], identity)
		return xxhash.Sum64(s.joined[start:])
	}
	var digest xxhash.Digest
	digest.Reset()
	_, _ = digest.WriteString(identity)
	_, _ = digest.WriteString(s.key)
	return digest.Sum64()
}

func (r rendezvous) owner(key Key) int {
	var best [1]int
	if found := r.preferred(best[:0], key, 1, nil); len(found) > 0 {
		return found[0]
	}
	return None
}

func (r rendezvous) preferred(dst []int, key Key, n int, admit func(int) bool) []int {
	var s scorer
	s.reset(key.text)
	first, scores := len(dst), make([]uint64, 0, 16)
	for _, c := range r {
		score := s.score(c.identity)
		rank := len(scores)
		for rank > 0 && scores[rank-1] < score {
			rank--
		}
		if rank == n || admit != nil && !admit(c.member) {
			continue
		}
		if len(scores) == n {
			scores, dst = scores[:n-1], dst[:len(dst)-1]
		}
		scores, dst = slices.Insert(scores, rank, score), slices.Insert(dst, first+rank, c.member)
	}
	return dst
}

func (r rendezvous) keeping(points []int) order {
	return slices.DeleteFunc(slices.Clone(r), func(c contender) bool { return points[c.member] == 0 })
}
