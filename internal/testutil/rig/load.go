package rig

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

const eventStream = "text/event-stream"

// Farm is a set of backends that answer with their own index.
type Farm []*Server

// StartFarm gives each backend a number of workers and a queue. work does a request's job. An event stream stays idle and takes no worker.
func StartFarm(backends, workers int, work func(backend int, r *http.Request)) (farm Farm, err error) {
	for i := range backends {
		busy := make(chan struct{}, workers)
		farm = append(farm, &Server{Address: FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Accept") == eventStream {
				// nginx would hold the header back until there is a body.
				w.Header().Set("X-Accel-Buffering", "no")
				_ = http.NewResponseController(w).Flush()
				<-r.Context().Done()
				return
			}
			select {
			case busy <- struct{}{}:
				work(i, r)
				<-busy
				_, _ = io.WriteString(w, strconv.Itoa(i))
			case <-r.Context().Done():
			}
		})})
		if err := farm[i].Start(); err != nil {
			farm.Kill()
			return nil, err
		}
	}
	return farm, nil
}

// Addresses lists the backends.
func (f Farm) Addresses() (addresses []string) {
	for _, server := range f {
		addresses = append(addresses, server.Address)
	}
	return addresses
}

// Kill stops all backends.
func (f Farm) Kill() {
	for _, server := range f {
		server.Kill()
	}
}

// StartWorkloadFarm starts the backends of a workload, which take as long as each request says.
func StartWorkloadFarm(w workload.Workload) (Farm, error) {
	return StartFarm(w.Backends, w.Workers(), func(backend int, r *http.Request) {
		work, _ := time.ParseDuration(r.Header.Get("X-Work"))
		time.Sleep(work * w.Slowdown(backend))
	})
}

// Ask sends a key in X-Key to a proxy before a farm, and returns the backend that served it.
func Ask(client *http.Client, proxy, key string, work time.Duration) (backend int, err error) {
	reply, err := Get(client, "http://"+proxy, "X-Key", key, "X-Work", strconv.FormatInt(int64(work), 10)+"ns")
	if err == nil && reply.Status != http.StatusOK {
		err = fmt.Errorf("the proxy answered with status %d", reply.Status)
	}
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(reply.Body)
}

// idleOwner asks until two answers in a row agree, since a proxy may still count the request before.
func idleOwner(client *http.Client, proxy, key string) (owner int, err error) {
	for last, tries := -1, 0; tries < 10; last, tries = owner, tries+1 {
		owner, err = Ask(client, proxy, key, 0)
		if err != nil || owner == last {
			return owner, err
		}
	}
	return 0, fmt.Errorf("%s has no stable owner on an idle system", key)
}

// RunWorkload plays a schedule through a proxy, open loop. A stretch above 1
// slows everything down, which keeps the concurrency and needs less of the machine.
func RunWorkload(w workload.Workload, proxy string, schedule []workload.Request, stretch time.Duration) (*workload.Score, error) {
	client, keys := NewClient(), w.Keys()
	defer client.CloseIdleConnections()
	owners := make([]int, len(keys))
	for i, key := range keys {
		var err error
		if owners[i], err = idleOwner(client, proxy, key); err != nil {
			return nil, err
		}
	}
	for _, request := range schedule {
		if request.Stream {
			stream, err := OpenStream(proxy, "X-Key: "+keys[request.Key], "Accept: "+eventStream)
			if err != nil {
				return nil, err
			}
			defer stream.Close()
		}
	}
	var requests sync.WaitGroup
	var mu sync.Mutex
	var failure error
	score, start := &workload.Score{Workload: w}, time.Now()
	for _, request := range schedule {
		if request.Stream {
			continue
		}
		due := start.Add(request.At * stretch)
		time.Sleep(time.Until(due))
		requests.Go(func() {
			backend, err := Ask(client, proxy, keys[request.Key], request.Work*stretch)
			// From when it was due, so that a stalled client cannot hide a delay.
			latency := time.Since(due) / stretch
			mu.Lock()
			defer mu.Unlock()
			failure = cmp.Or(failure, err)
			score.Add(request, owners[request.Key], backend, latency)
		})
	}
	requests.Wait()
	return score, failure
}
