package pin

import (
	"crypto/sha256"
	"strings"
	"testing"
	"time"
)

func TestADigestFollowsItsFormatAtAnyLength(t *testing.T) {
	for length := range 600 {
		key := strings.Repeat("k", length)
		want := sha256.Sum256([]byte("consistent_ring pin 1\x00pool\x00" + key))
		if DigestOf("pool", key) != Digest(want[:]) {
			t.Fatalf("a key of %d bytes has another digest", length)
		}
	}
}

func BenchmarkARequestWithAKnownKey(bench *testing.B) {
	table := NewTable(Limits{Idle: time.Hour, Max: 10, Saved: true})
	use(table, 1, a)
	bench.ReportAllocs()
	for bench.Loop() {
		use(table, 1, a)
	}
}
