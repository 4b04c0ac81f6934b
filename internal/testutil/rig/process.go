// Package rig runs real proxies and backends on loopback, for the integration
// tests and the benchmark. No part of it is linked into users' binaries.
package rig

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Ports lie below the ephemeral range, so that no outgoing connection takes
// one between its choice and its use, or while its server is down.
const firstPort, portCount = 10_000, 22_000

var lastPort = func() *atomic.Int32 {
	port := new(atomic.Int32)
	port.Store(rand.Int32N(portCount))
	return port
}()

// FreeAddress returns a loopback address that nothing listens on. It does not try to
// listen there, since a process that is being forked would hold the port for a moment.
func FreeAddress() string {
	for range portCount {
		address := "127.0.0.1:" + strconv.Itoa(int(firstPort+lastPort.Add(1)%portCount))
		if !listening(address) {
			return address
		}
	}
	panic("no free port on loopback")
}

// Process is a proxy that runs in the foreground.
type Process struct {
	// Address is where it serves.
	Address string

	cmd    *exec.Cmd
	exited chan struct{}
	mu     sync.Mutex
	output bytes.Buffer
}

const startTimeout, stopTimeout = 3 * time.Minute, 10 * time.Second

func listening(address string) bool {
	conn, err := net.Dial("tcp", address)
	return err == nil && conn.Close() == nil
}

// Run starts a program and waits until it listens at an address.
func Run(cmd *exec.Cmd, address string) (*Process, error) {
	return start(cmd, address, func(*Process) bool { return listening(address) })
}

func start(cmd *exec.Cmd, address string, ready func(*Process) bool) (*Process, error) {
	p := &Process{Address: address, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = p, p, time.Second
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait()
		close(p.exited)
	}()
	for deadline := time.Now().Add(startTimeout); !ready(p); {
		select {
		case <-p.exited:
			return nil, fmt.Errorf("%s ended at its start: %s", cmd.Path, p.Output())
		case <-time.After(10 * time.Millisecond):
		}
		if time.Now().After(deadline) {
			p.Stop()
			return nil, fmt.Errorf("%s did not start in %s: %s", cmd.Path, startTimeout, p.Output())
		}
	}
	return p, nil
}

func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

// Output returns what the process has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// PID returns the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal, as to freeze the process.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill ends the process with no warning, and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// Stop ends the process and waits for it.
func (p *Process) Stop() {
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
	case <-time.After(stopTimeout):
		p.Kill()
	}
}
