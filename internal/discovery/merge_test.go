package discovery

import (
	"sync"
	"testing"
	"time"
)

func named(key string, answer *Answer) *Name { return &Name{Source: Source{Key: key}, answer: answer} }

func TestAFreshAnswerOutranksAKeptOne(t *testing.T) {
	now := time.Now()
	blue := named("blue:80", &Answer{Dials: []string{"10.0.0.1:80", "10.0.0.2:80"}, Err: errNoAddress, KeptUntil: now.Add(time.Second)})
	green := named("green:80", &Answer{Dials: []string{"10.0.0.2:80"}})
	merged := Merge([]*Name{blue, green}, now)
	if len(merged) != 2 {
		t.Fatalf("got %d addresses, want 2", len(merged))
	}
	if shared := merged[0]; shared.IsKept || len(shared.Sources) != 1 || shared.Sources[0] != "green:80" {
		t.Errorf("the address that has passed to green is %+v", shared)
	}
	if !merged[1].IsKept {
		t.Errorf("blue's other address is %+v", merged[1])
	}
	if later := Merge([]*Name{blue, green}, now.Add(time.Second)); len(later) != 1 {
		t.Errorf("got %d addresses once the kept answer has lapsed, want 1", len(later))
	}
}

func TestANameThatRecoversDuringAMergeKeepsItsAddresses(t *testing.T) {
	now, dials := time.Now(), []string{"10.0.0.1:80"}
	answers := []*Answer{{Dials: dials}, {Dials: dials, Err: errNoAddress, KeptUntil: now.Add(time.Hour)}}
	name := named("app:80", answers[0])
	const rounds = 100_000
	var answering sync.WaitGroup
	defer answering.Wait()
	answering.Go(func() {
		for i := range 10 * rounds {
			name.mu.Lock()
			name.answer = answers[i%2]
			name.mu.Unlock()
		}
	})
	for range rounds {
		if len(Merge([]*Name{name}, now)) != 1 {
			t.Fatal("the address was lost")
		}
	}
}
