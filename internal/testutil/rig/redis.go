package rig

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/valkey-io/valkey-go"
)

// Redis is a Redis or Valkey server, or a Sentinel.
type Redis struct {
	*Process
	Program, Address, Dir string
	Password              string
	Database              int
}

// Start runs the server with its default settings, but for its address, folder and password and the given lines.
func (r *Redis) Start(settings ...string) (err error) {
	host, port, _ := net.SplitHostPort(r.Address)
	lines := []string{"bind " + host, "port " + port, fmt.Sprintf("dir %q", r.Dir)}
	if r.Password != "" {
		lines = append(lines, "requirepass "+r.Password, "masterauth "+r.Password)
	}
	config, args := strings.Join(append(lines, settings...), "\n"), []string{filepath.Join(r.Dir, "redis.conf")}
	if err := os.WriteFile(args[0], []byte(config), 0o600); err != nil {
		return err
	}
	if strings.Contains(config, "sentinel monitor") {
		args = append(args, "--sentinel")
	}
	r.Process, err = Run(exec.Command(r.Program, args...), r.Address)
	return err
}

// URL is what a config names the server by.
func (r *Redis) URL() string {
	return fmt.Sprintf("redis://:%s@%s/%d", url.QueryEscape(r.Password), r.Address, r.Database)
}

// Do runs a command on a connection of its own.
func (r *Redis) Do(command ...string) valkey.ValkeyResult {
	client, err := valkey.NewClient(valkey.ClientOption{
		InitAddress: []string{r.Address}, Password: r.Password, SelectDB: r.Database, ForceSingleClient: true, DisableCache: true, DisableRetry: true, PipelineMultiplex: -1,
	})
	if err != nil {
		return valkey.NewErrorResult(err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return client.Do(ctx, client.B().Arbitrary(command[0]).Args(command[1:]...).Build())
}
