package rig

import (
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
)

// A child holds a copy of every listener between its fork and its exec.
func TestPortsAreUsableWhileProcessesStart(t *testing.T) {
	var done atomic.Bool
	var forking sync.WaitGroup
	defer forking.Wait()
	defer done.Store(true)
	for range 2 {
		forking.Go(func() {
			for i := 0; i < 1000 && !done.Load(); i++ {
				_ = exec.Command(os.Args[0], "-test.list", "^$").Run()
			}
		})
	}
	for range 3000 {
		address := FreeAddress()
		listener, err := net.Listen("tcp", address)
		if err != nil {
			t.Fatalf("a free address: %v", err)
		}
		_ = listener.Close()
		server := Server{Address: address, Handler: http.NotFoundHandler()}
		if err := server.Start(); err != nil {
			t.Fatalf("an address that was just closed: %v", err)
		}
		server.Kill()
	}
}
